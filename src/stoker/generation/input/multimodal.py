"""Expands a prompt's images into placeholder tokens, finds their positions, and prepares their tiles."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stoker.block_files import MediaRun
from stoker.errors import ModelError, RequestError
from stoker.generation.input.chat_format import ChatFormat
from stoker.generation.request.content import omission_note
from stoker.generation.request.types import Chat
from stoker.images.allowlist import MediaAllowlist
from stoker.images.input import NO_IMAGES, ImageInput, Parts, images_in, join_parts
from stoker.models.checkpoint import Checkpoint, read_json
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.models.vision import usable_vision
from stoker.protocol.request import MAX_TILE_TOKENS, ImageTiles
from stoker.text.image_placeholders import TextPlaceholders
from stoker.text.parser import ParserConfig

if TYPE_CHECKING:
    from stoker.images.loader import ImageLoader, ProcessedImage

# The prompt as marked text, its parser config, and its images in the prompt's order.
PreparedChat = tuple[str, ParserConfig, list["ProcessedImage"]]


class ImagePlaceholder(NamedTuple):
    image: "ProcessedImage"
    offsets: list[tuple[int, int]]  # the first and last position of each tile


def images_of(messages: Sequence[dict[str, Any]]) -> list[ImageInput]:
    return [image for message in messages for image in images_in(message.get("content"))]


def media_runs(images: Sequence[ImagePlaceholder]) -> list[MediaRun]:
    return [(first, last, image.hash) for image, offsets in images for first, last in offsets]


def has_result_images(chat: Chat) -> bool:
    return any(message["role"] == "tool" and images_in(message["content"]) for message in chat.messages)


def without_unusable_images(chat: Chat, multimodal: "MultimodalProcessor | None", salt: str | None = None) -> Chat:
    """Puts a note in place of each image in a tool's result that the model cannot take.

    With the request's cache salt, the images are decoded into the cache, which also finds damaged pixels.
    """
    if not has_result_images(chat):
        return chat
    images = images_of(chat.messages)
    reasons = multimodal.unusable(images, salt) if multimodal else dict.fromkeys(images, NO_IMAGES)

    def with_notes(message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] != "tool" or not any(image in reasons for image in images_in(message["content"])):
            return message
        parts = (omission_note(part.name, reasons[part]) if part in reasons else part for part in message["content"])
        return message | {"content": join_parts(parts)}

    return replace(chat, messages=list(map(with_notes, chat.messages)))


class MultimodalProcessor:
    """Reads the model's processor files on first use, so text requests work without them."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, allowlist: MediaAllowlist) -> None:
        self._allowlist = allowlist
        self._folder = checkpoint.path
        # A GGUF model's settings come from its projector, which the engine has just read too.
        self._config = vision.checkpoint.config if (vision := usable_vision(checkpoint)) else {}
        self._max_tile_tokens = vision.config.tile_tokens if vision else MAX_TILE_TOKENS
        self._is_gguf = checkpoint.format == "gguf"
        self._tokenizer = tokenizer

    def load(self, images: Sequence[ImageInput], copies: int = 1) -> "list[ProcessedImage]":
        try:
            loader = self._loader
        except (ModelError, ValueError) as error:
            reason = f"{NO_IMAGES}, because its processor files are missing or unusable ({error})"
            raise images[0].unsupported(reason) from None
        loaded = loader.load(images, copies)
        for image, processed in zip(images, loaded, strict=True):
            if (tokens := loader.processor.tile_tokens(processed.layout)) > self._max_tile_tokens:
                limit = f"but its config allows {self._max_tile_tokens}"
                raise image.unsupported(f"the model's processor files give it {tokens} tokens, {limit}")
        return loaded

    def unusable(self, images: Sequence[ImageInput], salt: str | None) -> dict[ImageInput, str]:
        try:
            loader = self._loader
        except (ModelError, ValueError):
            return dict.fromkeys(images, NO_IMAGES)
        return loader.unusable(images, salt)

    def prepare(self, chat_format: ChatFormat, chat: Chat, *, constrained: bool, copies: int) -> PreparedChat:
        processed = self.load(images_of(chat.messages), copies)
        processor = self._loader.processor
        mark = self._tokenizer.controls.mark
        placeholders = TextPlaceholders(mark(processor.placeholder))
        numbers = iter(range(len(processed)))

        def with_placeholders(message: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(parts := message.get("content"), Parts):
                return message
            texts = (part if isinstance(part, str) else placeholders.name(next(numbers)) for part in parts)
            return message | {"content": "".join(texts)}

        chat = replace(chat, messages=list(map(with_placeholders, chat.messages)))
        text, parser_config = chat_format.prepare(chat, constrained=constrained, placeholders=placeholders)
        text, order = placeholders.fill(text, [mark(processor.text(image.layout)) for image in processed])
        return text, parser_config, [processed[number] for number in order]

    def place(self, processed: "Sequence[ProcessedImage]", ids: list[int]) -> tuple[ImagePlaceholder, ...]:
        tile_tokens = self._loader.processor.tile_tokens
        positions = [position for position, token in enumerate(ids) if token == self._token_id]
        lengths = [tile_tokens(image.layout) for image in processed for _ in range(image.layout.tiles)]
        if len(positions) != sum(lengths):
            message = "The number of image tokens in the prompt does not match its images"
            raise RequestError(message, param="messages", code="template_error")
        runs = ((positions[start], positions[end - 1]) for start, end in pairwise(accumulate(lengths, initial=0)))
        return tuple(ImagePlaceholder(image, [next(runs) for _ in range(image.layout.tiles)]) for image in processed)

    def tiles(self, images: Sequence[ImagePlaceholder], cache_salt: str) -> list[ImageTiles]:
        loader = self._loader
        levels = loader.processor.levels()
        return [ImageTiles(image.hash, offsets, loader.pixels(image, cache_salt), levels) for image, offsets in images]

    def without_image_tokens(self, ids: list[int]) -> list[int]:
        with suppress(ModelError, ValueError):  # Without its processor files, the model has taken no image.
            return [token for token in ids if token != self._token_id]
        return ids

    def forget(self) -> None:
        if "_loader" in vars(self):
            self._loader.forget()

    @cached_property
    def _token_id(self) -> int:
        return self._tokenizer.encode(self._loader.processor.token)[-1]

    @cached_property
    def _loader(self) -> "ImageLoader":
        from stoker.images.loader import ImageLoader
        from stoker.images.processors import read_processor

        model_type = str(self._config.get("model_type"))
        if self._is_gguf:
            processor = read_processor(model_type, self._config.get("image_processor", {}), {}, gguf=True)
        else:
            files = (self._folder / f"{name}_config.json" for name in ("preprocessor", "processor"))
            processor = read_processor(model_type, *(read_json(file, required=False) for file in files))
        for token in (*re.findall("<[^<]*", processor.placeholder), processor.token):
            if token not in self._tokenizer.controls.markers:  # otherwise a client's text could contain it
                raise ValueError(f"{token} is not a special token")
        return ImageLoader(processor, self._allowlist)
