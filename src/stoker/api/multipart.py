"""Splits a multipart/form-data body into its parts as it arrives. A large one goes to a temporary file."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, cast

import xxhash

from stoker.checks import require_at_most
from stoker.errors import EngineError, RequestError

FORM_TYPE = "multipart/form-data"
_MAX_PARTS = 64
_MAX_BOUNDARY_BYTES = 256  # The parser takes no more.
_PIECE_BYTES = 1 << 20  # A form of up to this size stays in memory.


class _Spool:
    """Holds the contents of a form's parts. Any thread may read it, and it is deleted once its last reader has gone."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(_PIECE_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, _discard, self._file)

    def append(self, data: bytes) -> None:
        """All of the content is appended before any is read."""
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            message = f"The upload cannot be written to the server's temporary folder: {error.strerror}"
            raise EngineError(message, code="insufficient_storage") from None
        self.size += len(data)

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing repeats the write that failed.
        file.close()


class Part:
    def __init__(self, spool: _Spool) -> None:
        self.name = ""
        self.filename: str | None = None
        self.size = 0
        self._spool = spool
        self._start = spool.size

    def read(self, offset: int, size: int) -> bytes:
        return self._spool.read(self._start + offset, max(0, min(size, self.size - offset)))

    def pieces(self) -> Iterator[bytes]:
        return (self.read(offset, _PIECE_BYTES) for offset in range(0, self.size, _PIECE_BYTES))

    def open(self) -> IO[bytes]:
        """Returns a seekable file with a position of its own. It need not be closed."""
        return cast(IO[bytes], _PartFile(self))


class _PartFile(io.RawIOBase):
    def __init__(self, part: Part) -> None:
        self._part, self._position = part, 0

    def read(self, size: int = -1) -> bytes:
        data = self._part.read(self._position, self._part.size if size < 0 else size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._part.size)[whence]) < 0:
            raise OSError("The position is before the start of the file")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    seekable = readable


class Form:
    """Takes a body in pieces, through `write` and then `finish`. Both raise RequestError if it is not a form."""

    def __init__(self, content_type: str | None) -> None:
        from python_multipart.multipart import MultipartParser, parse_options_header

        kind, options = parse_options_header(content_type)
        if kind.lower() != FORM_TYPE.encode() or not 0 < len(options.get(b"boundary", b"")) <= _MAX_BOUNDARY_BYTES:
            raise RequestError(f"The request body must be {FORM_TYPE}, with a boundary", code="invalid_form")
        self._builder = builder = _Builder()
        self._parser = MultipartParser(
            options[b"boundary"],
            {
                "on_part_begin": builder.begin_part,
                "on_header_field": builder.add_header_name,
                "on_header_value": builder.add_header_value,
                "on_header_end": builder.end_header,
                "on_part_data": builder.add_content,
                "on_end": builder.end,
            },
        )

    @property
    def parts(self) -> list[Part]:
        return self._builder.parts

    def write(self, data: bytes) -> None:
        from python_multipart.exceptions import FormParserError

        try:
            self._parser.write(data)
        except FormParserError as error:
            raise RequestError(f"The request body is not a valid form: {error}", code="invalid_form") from None

    def finish(self) -> None:
        if not self._builder.ended:
            raise RequestError("The form ends before its last boundary", code="invalid_form")

    def digest(self) -> bytes:
        """Leaves out the boundary, which a client draws anew each time that it sends the form."""
        outline = [(part.name, part.filename, part.size) for part in self.parts]
        return self._builder.contents.digest() + repr(outline).encode()


class _Builder:
    """The parser's callbacks. As methods of `Form`, they would make a reference cycle, which would keep the file."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.contents = xxhash.xxh3_128()
        self.ended = False
        self._spool = _Spool()
        self._header_name = self._header_value = b""

    def begin_part(self) -> None:
        require_at_most(len(self.parts) + 1, _MAX_PARTS, "The form", "fields")
        self.parts.append(Part(self._spool))

    def add_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def add_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def end_header(self) -> None:
        from python_multipart.multipart import parse_options_header

        if self._header_name.lower() == b"content-disposition":
            part, options = self.parts[-1], parse_options_header(self._header_value)[1]
            part.name = options.get(b"name", b"")[:64].decode(errors="replace")
            if (filename := options.get(b"filename")) is not None:
                part.filename = filename.decode(errors="replace")
        self._header_name = self._header_value = b""

    def add_content(self, data: bytes, start: int, end: int) -> None:
        self._spool.append(content := data[start:end])
        self.contents.update(content)
        self.parts[-1].size += len(content)

    def end(self) -> None:
        self.ended = True
