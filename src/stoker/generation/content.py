"""Checking a message's content: a text, or a list of parts that are texts and images."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from stoker.errors import RequestError
from stoker.generation.request import checked, unsupported
from stoker.images.picture import Parts, Picture, joined, pictures_in

PartReader = Callable[[Mapping[str, Any], str], str | Picture]  # from a part and its name
Detail = Literal["auto", "low", "high", "original"] | None


class _ImageUrl(Struct):
    url: str
    detail: Detail = None


def text_at(key: str) -> PartReader:
    return lambda part, name: checked(part.get(key), str, f"{name}.{key}")


def picture_of(source: Any, part: Mapping[str, Any], name: str) -> Picture:
    return Picture(source, name, low_detail=checked(part.get("detail"), Detail, f"{name}.detail") == "low")


def _image_url(part: Mapping[str, Any], name: str) -> Picture:
    image = checked(part.get("image_url"), str | _ImageUrl, f"{name}.image_url")
    if isinstance(image, str):
        return picture_of(image, part, name)
    return Picture(image.url, name, low_detail=image.detail == "low")


CHAT_PARTS: dict[str, PartReader] = {
    "text": text_at("text"),
    "refusal": text_at("refusal"),
    "image_url": _image_url,
    "image": lambda part, name: picture_of(part.get("image"), part, name),
}


def holds_objects(content: Any) -> bool:
    """Those that are no JSON values, and that only `check_content` can check."""
    return isinstance(content, Parts) or (isinstance(content, list | tuple) and any(map(_is_image, content)))


def check_content(content: Any, name: str, readers: Mapping[str, PartReader], role: str) -> str | Parts:
    """`readers` has one for each accepted type of part."""
    if isinstance(content, str):
        return content
    parts = content if holds_objects(content) else checked(content, str | list[dict[str, Any]], name)
    read = parts if isinstance(parts, Parts) else joined(_read_parts(parts, name, readers))
    if role not in ("user", "tool") and (pictures := pictures_in(read)):
        message = f"Invalid {pictures[0].name}: only a user's message or a tool's result can hold an image"
        raise RequestError(message, param=pictures[0].name)
    return read


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind == "image"


def _read_parts(parts: Sequence[Any], name: str, readers: Mapping[str, PartReader]) -> list[str | Picture]:
    read = []
    for index, given in enumerate(parts):
        part = given if isinstance(given, Mapping) else checked(given, dict[str, Any], f"{name}[{index}]")
        kind = checked(part.get("type"), str, f"{name}[{index}].type")
        if kind not in readers:
            raise unsupported(f"{name}[{index}].type", f"Content of type {kind!r} in {name}")
        read.append(readers[kind](part, f"{name}[{index}]"))
    return read
