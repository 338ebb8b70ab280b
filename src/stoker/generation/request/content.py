"""Reads a message's content parts. In a tool's result, a part that the model cannot take becomes a note."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Required, TypedDict

from msgspec import Struct

from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.images.input import ImageInput, Parts, images_in, join_parts
from stoker.request_warnings import warn

PartReader = Callable[[Mapping[str, Any], str], str | ImageInput]  # takes a content part and its name for errors
Detail = Literal["auto", "low", "high", "original"] | None
_FILE_TYPES = ("file", "input_file", "document")


class ImageUrl(Struct):
    url: str
    detail: Detail = None


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class ImagePart(TypedDict, total=False):
    type: Required[Literal["image_url", "image"]]
    image_url: str | ImageUrl
    image: Any
    detail: Detail


def check_content(content: Any, name: str, readers: Mapping[str, PartReader], role: str) -> str | Parts:
    """`readers` maps each accepted part type to its reader."""
    if isinstance(content, str):
        return content
    parts = content if has_image_objects(content) else checked(content, str | list[dict[str, Any]], name)
    read = parts if isinstance(parts, Parts) else join_parts(_read_parts(parts, name, readers, role))
    images = images_in(read)
    if images and role not in ("user", "tool"):
        message = f"Invalid {images[0].name}: only a user's message or a tool's result can hold an image"
        raise RequestError(message, param=images[0].name)
    return read


def _read_parts(
    parts: Sequence[Any], name: str, readers: Mapping[str, PartReader], role: str
) -> list[str | ImageInput]:
    read = []
    for index, given in enumerate(parts):
        part = given if isinstance(given, Mapping) else checked(given, dict[str, Any], f"{name}[{index}]")
        kind = checked(part.get("type"), str, f"{name}[{index}].type")
        path = f"{name}[{index}]"
        if role == "tool" and part.get("file_id"):
            kind = "file"
        elif role == "tool" and kind not in readers and isinstance(part.get("text"), str):  # another API's text part
            kind = "text"
        read.append(readers[kind](part, path) if kind in readers else unreadable_part(kind, path, role))
    return read


def unreadable_part(kind: str, name: str, role: str) -> str:
    """Returns a note for a part of a tool's result. In any other message, the part is refused."""
    if role != "tool":
        raise unsupported_part(kind, name)
    what = "PDFs or other files" if kind in _FILE_TYPES else f"content of type {kind[:64]!r}"
    return omission_note(name, f"this model cannot read {what}")


def unsupported_part(kind: str, name: str) -> RequestError:
    if kind in _FILE_TYPES:  # On these words, Claude Code removes the file from its history.
        message = f"This model does not support PDF input or other files, but {name} has the type {kind!r}"
        return RequestError(message, param=f"{name}.type", code="unsupported_parameter")
    return unsupported(f"{name}.type", f"Content of type {kind!r} in {name}")


def omission_note(name: str, reason: str) -> str:
    """Returns the text that replaces a part of a tool's result.

    An agent sends the result with every later request, so refusing it would end the session.
    """
    warn("omitted_content", name, f"{name} was replaced with a note to the model: {reason}")
    return f"[Part of this result was left out: {reason}.]"


def has_image_objects(content: Any) -> bool:
    """Returns whether the content may hold bytes, paths or PIL images, which are not JSON."""
    if not isinstance(content, list | tuple):
        return False
    kinds = (part.get("type") for part in content if isinstance(part, Mapping))
    return isinstance(content, Parts) or any(isinstance(kind, str) and kind == "image" for kind in kinds)


def text_reader(key: str) -> PartReader:
    return lambda part, name: checked(part.get(key), str, f"{name}.{key}")


def image_part(source: Any, part: Mapping[str, Any], name: str) -> ImageInput:
    return ImageInput(source, name, low_detail=checked(part.get("detail"), Detail, f"{name}.detail") == "low")


def _image_url(part: Mapping[str, Any], name: str) -> ImageInput:
    image = checked(part.get("image_url"), ImagePart.__annotations__["image_url"], f"{name}.image_url")
    if isinstance(image, str):
        return image_part(image, part, name)
    return ImageInput(image.url, name, low_detail=image.detail == "low")


CHAT_PARTS: dict[str, PartReader] = {
    "text": text_reader("text"),
    "refusal": text_reader("refusal"),
    "image_url": _image_url,
    "image": lambda part, name: image_part(part.get("image"), part, name),
}
