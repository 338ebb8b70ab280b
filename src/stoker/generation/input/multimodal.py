"""Pictures in a prompt: their text, their positions among its ids, and their form on the wire."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stoker.block_files import MediaRun
from stoker.errors import ModelError, RequestError
from stoker.generation.request.terms import current_terms
from stoker.generation.request.types import Chat
from stoker.images.input import ImageInput, Parts, images_in
from stoker.models.checkpoint import VISION, Checkpoint, read_json
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.text.chat import ChatFormat
from stoker.text.image_placeholders import TextPlaceholders
from stoker.text.parser import ParserConfig
from stoker.wire.messages import IMAGE, MediaItem, MultimodalInputs, pad_value
from stoker.wire.tensors import Tensor

if TYPE_CHECKING:
    from stoker.images.loader import ImageLoader, ProcessedImage


class ImagePlaceholder(NamedTuple):
    view: "ProcessedImage"
    offsets: list[tuple[int, int]]  # the first and last position of each tile


def images_of(messages: Sequence[dict[str, Any]]) -> list[ImageInput]:
    return [picture for message in messages for picture in images_in(message.get("content"))]


def media_runs(pictures: Sequence[ImagePlaceholder]) -> list[MediaRun]:
    return [(first, last, view.hash) for view, offsets in pictures for first, last in offsets]


def cannot_see(picture: ImageInput, reason: str = "This model cannot see images") -> RequestError:
    return RequestError(f"{reason}, and {picture.name} has one", param=picture.name, code="unsupported_parameter")


class MultimodalProcessor:
    """Of a model whose engine takes pictures. Its processor is read on first use, so text is served without one."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._folder: Path = checkpoint.path
        self._model_type = str(checkpoint.config.get(VISION, {}).get("model_type"))
        self._tokenizer = tokenizer

    def views(self, pictures: Sequence[ImageInput], copies: int = 1) -> "list[ProcessedImage]":
        try:
            viewer = self._viewer
        except (ModelError, ValueError) as error:
            reason = f"This model's processor files are missing or unusable ({error}), so it cannot see images"
            raise cannot_see(pictures[0], reason) from None
        return viewer.views(pictures, copies)

    def prepare(
        self, form: ChatFormat, chat: Chat, *, constrained: bool, copies: int
    ) -> "tuple[str, ParserConfig, list[ProcessedImage]]":
        """The prompt as marked text, and its pictures in their order there."""
        views = self.views(images_of(chat.messages), copies)
        processor, mark = self._viewer.processor, self._tokenizer.controls.mark
        placeholders, numbers = TextPlaceholders(mark(processor.placeholder)), iter(range(len(views)))

        def with_placeholders(message: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(parts := message.get("content"), Parts):
                return message
            return message | {
                "content": "".join(p if isinstance(p, str) else placeholders.name(next(numbers)) for p in parts)
            }

        chat = replace(chat, messages=list(map(with_placeholders, chat.messages)))
        text, expected = form.prepare(chat, constrained=constrained, placeholders=placeholders)
        text, order = placeholders.fill(text, [mark(processor.text(view.layout)) for view in views])
        return text, expected, [views[number] for number in order]

    def place(self, views: "Sequence[ProcessedImage]", ids: list[int]) -> tuple[ImagePlaceholder, ...]:
        token, length = self._token_id, self._viewer.processor.tile_tokens
        positions = [position for position, one in enumerate(ids) if one == token]
        if len(positions) != length * sum(view.layout.tiles for view in views):
            message = "The prompt's image tokens are not those that this model makes of its images"
            raise RequestError(message, param="messages", code="template_error")
        runs = ((first, first + length - 1) for first in positions[::length])
        return tuple(ImagePlaceholder(view, [next(runs) for _ in range(view.layout.tiles)]) for view in views)

    def wire_fields(self, pictures: Sequence[ImagePlaceholder], ids: list[int]) -> dict[str, Any]:
        """This decodes the pictures, so it comes after every other check."""
        padded, items = ids.copy(), []
        for view, offsets in pictures:
            pad, tiles = pad_value(IMAGE, view.hash), Tensor.of(self._viewer.pixels(view, current_terms().cache_salt))
            items.append(MediaItem(modality=IMAGE, hash=view.hash, pad_value=pad, offsets=offsets, feature=tiles))
            for first, last in offsets:
                padded[first : last + 1] = [pad] * (last + 1 - first)
        media = MultimodalInputs(mm_items=items, im_token_id=self._token_id)
        return {"input_ids": padded, "input_ids_unpadded": ids, "multimodal_inputs": media}

    def forget(self) -> None:
        if "_viewer" in vars(self):
            self._viewer.forget()

    @cached_property
    def _token_id(self) -> int:
        return self._tokenizer.encode(self._viewer.processor.token)[-1]

    @cached_property
    def _viewer(self) -> "ImageLoader":
        from stoker.images.loader import ImageLoader
        from stoker.images.processors import read_processor

        files = (self._folder / f"{name}_config.json" for name in ("preprocessor", "processor"))
        processor = read_processor(self._model_type, *(read_json(file, required=False) for file in files))
        for token in (processor.placeholder, processor.token):
            if token not in self._tokenizer.controls.markers:  # or a client could write it
                raise ValueError(f"{token} is not a special token")
        return ImageLoader(processor)
