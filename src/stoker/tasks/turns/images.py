"""Images in stored turns. A turn holds the files themselves, so they last as long as it does, and no longer."""

from collections.abc import Sequence
from itertools import zip_longest

from stoker.block_files import MediaRun
from stoker.errors import RequestError
from stoker.generation.input.multimodal import ImagePlaceholder, images_of
from stoker.generation.input.processor import InputProcessor
from stoker.images.input import ImageInput, Parts, Stored
from stoker.sessions.records import Message, Turn


def as_stored(message: Message) -> Message:
    """In OpenAI's shape, so that an exported message can be sent again."""
    if not isinstance(parts := message["content"], Parts):
        return message
    return message | {"content": list(map(_stored_part, parts))}


def revived(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": Parts(map(_revived_part, parts))}


def stored_urls(messages: list[Message]) -> list[str]:
    contents = (parts for message in messages if isinstance(parts := message.get("content"), list))
    return [part["image_url"]["url"] for parts in contents for part in parts if "image_url" in part]


def kept_images(input_processor: InputProcessor, path: list[Turn], length: int) -> tuple[ImagePlaceholder, ...]:
    """Those among the first `length` tokens of the path's last turn, for a prompt that goes on from its ids."""
    runs = [run for run in path[-1].content.media if run[0] < length] if path else []
    if not runs:
        return ()
    images = images_of([revived(message) for turn in path for message in turn.content.messages])
    processed = {image.hash: image for image in input_processor.multimodal_for(images).load(images)}
    placed = []
    while runs:
        if (image := processed.get(runs[0][2])) is None:
            raise RequestError("This session's images were prepared for another model", param="session")
        own, runs = runs[: image.layout.tiles], runs[image.layout.tiles :]
        if len(own) < image.layout.tiles or own[-1][1] >= length:
            raise RequestError("session.offset is inside an image", param="session.offset")
        placed.append(ImagePlaceholder(image, [(first, last) for first, last, _ in own]))
    return tuple(placed)


def first_difference(one: Sequence[MediaRun], other: Sequence[MediaRun]) -> int | None:
    """The position from which equal ids no longer stand for the same thing."""
    differing = (pair for pair in zip_longest(one, other) if pair[0] != pair[1])
    return min((run[0] for run in next(differing, ()) if run), default=None)


def _stored_part(part: str | ImageInput) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.data_url(), "detail": "low" if part.low_detail else "auto"}}


def _revived_part(part: Message) -> str | ImageInput:
    if image := part.get("image_url"):
        return ImageInput(Stored(image["url"]), "session", low_detail=image["detail"] == "low")
    return str(part["text"])
