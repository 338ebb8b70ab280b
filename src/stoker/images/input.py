"""An image in a message. It is read only once a model that takes images needs it."""

import base64
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stoker.errors import RequestError
from stoker.images.allowlist import EMPTY_ALLOWLIST, WEB_PORTS, MediaAllowlist, read_file
from stoker.images.limits import UnusableImageError, check_bytes, media_type

NO_IMAGES = "this model takes no images"
_REFUSAL = "Could not process image"  # On these words, Claude Code removes the image from its history.
_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


class Base64(NamedTuple):
    text: str


class Stored(NamedTuple):
    """A data URL from a stored session, which has passed the size limit already."""

    url: str


class _Unreadable(NamedTuple):
    reason: str


class ImageInput:
    """`source` is a file's bytes, a path, a PIL image, or one of the classes above. A `str` is always a URL.

    Untrusted JSON therefore cannot name a file outside the allowlist.
    """

    def __init__(self, source: Any, name: str, *, low_detail: bool = False) -> None:
        self._source = source
        self._data: bytes | None = None
        self.name = name  # the content part, as errors name it
        self.low_detail = low_detail
        self.fault = ""  # why it could not be used, once that has happened

    def read(self, allowlist: MediaAllowlist = EMPTY_ALLOWLIST, deadline: float = 0) -> bytes:
        """Returns the file's bytes, reading them once. A download has until `deadline`, on the monotonic clock."""
        if self._data is None:
            with self.as_request_errors():
                try:
                    self._data = _read(self._source, allowlist, deadline)
                except UnusableImageError as error:
                    self._source = _Unreadable(str(error))  # A host that has stalled must not be waited for again.
                    raise
            self._source = None
        return self._data

    def data_url(self) -> str:
        return f"data:{media_type(self.read())};base64,{base64.b64encode(self.read()).decode()}"

    def unsupported(self, reason: str = NO_IMAGES) -> RequestError:
        return RequestError(f"{_REFUSAL} in {self.name}: {reason}", param=self.name, code="unsupported_parameter")

    @contextmanager
    def as_request_errors(self) -> Iterator[None]:
        try:
            yield
        except UnusableImageError as error:
            self.fault = str(error)
            raise RequestError(f"{_REFUSAL} in {self.name}: {error}", param=self.name, code="invalid_image") from None


class Parts(tuple[str | ImageInput, ...]):
    """The checked content of a message that has images."""

    __slots__ = ()


def join_parts(parts: Iterable[str | ImageInput]) -> str | Parts:
    """Joins adjacent texts with newlines."""
    merged: list[str | ImageInput] = []
    lines: list[str] = []
    for part in parts:
        if isinstance(part, str):
            lines.append(part)
        else:
            merged += ["\n".join(lines), part]
            lines = []
    return Parts(filter(None, [*merged, "\n".join(lines)])) if merged else "\n".join(lines)


def images_in(content: Any) -> list[ImageInput]:
    return [part for part in content if isinstance(part, ImageInput)] if isinstance(content, Parts) else []


def _read(source: Any, allowlist: MediaAllowlist, deadline: float) -> bytes:
    try:
        match source:
            case Stored(url):
                return base64.b64decode(url.partition(",")[2])
            case _Unreadable(reason):
                raise UnusableImageError(reason)
            case Base64(text):
                return _from_base64(text)
            case bytes() | bytearray() | memoryview():
                check_bytes(memoryview(source).nbytes)
                return bytes(source)
            case os.PathLike():
                return read_file(Path(source))
            case str():
                return _from_url(source, allowlist, deadline)
    except ValueError:  # such as a port that is no number, or a null character
        raise UnusableImageError("its address is malformed") from None
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(source, pillow.Image):
        from stoker.images.decoding import as_png

        return as_png(source)
    raise UnusableImageError(f"an image is a URL, bytes, a pathlib.Path or a PIL image, not {type(source).__name__}")


def _from_url(url: str, allowlist: MediaAllowlist, deadline: float) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        header, _, text = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise UnusableImageError("a data URL must hold base64, as in data:image/png;base64,...")
        return _from_base64(text)
    if scheme == "file":
        return read_file(allowlist.file(urlsplit(url)))
    if scheme in WEB_PORTS:
        from stoker.images.fetching import fetch

        return fetch(url, allowlist, deadline)
    message = "it is not a URL such as data:image/png;base64,... (the library takes a file as a pathlib.Path)"
    raise UnusableImageError(message)


def _from_base64(text: str) -> bytes:
    """Accepts either alphabet, with or without line breaks and padding."""
    try:
        digits = text.encode("ascii").translate(_STANDARD_BASE64, b" \t\r\n").rstrip(b"=")
        check_bytes(len(digits) * 3 // 4)
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise UnusableImageError("the image is not valid base64") from None
