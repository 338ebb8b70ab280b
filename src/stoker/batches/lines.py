"""Reads an input file as lines of text, in bounded memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from stoker.errors import RequestError
from stoker.system import open_for_reading

MAX_LINE_LENGTH = 32 << 20  # The limit of a request's body.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class LineError(RequestError):
    """A fault at one line of an input file."""

    def __init__(self, line: int, message: str, *, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message, param=param, code=code)
        self.line = line


def detect_encoding(file: Path) -> str:
    with open(file, "rb", opener=open_for_reading) as start:
        return json.detect_encoding(start.read(4))


def read_lines(file: Path, encoding: str | None = None) -> Iterator[str]:
    """Every kind of line ending becomes "\\n". Bytes that cannot be decoded are kept for `check_text` to find."""
    encoding = encoding or detect_encoding(file)
    with open(file, encoding=encoding, errors="surrogateescape", opener=open_for_reading) as text:
        number = 1
        try:
            while line := text.readline(MAX_LINE_LENGTH + 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise LineError(number, f"The line is over {MAX_LINE_LENGTH >> 20} MiB", code="request_too_large")
                yield line.removeprefix("\ufeff")  # Files that were joined have a byte order mark at each seam.
                number += 1
        except UnicodeError:
            raise LineError(number, f"The file is not {encoding} text, here or soon after", param="encoding") from None


def check_text(line: str, number: int) -> str:
    if _NOT_TEXT.search(line):
        raise LineError(number, "The line is not valid text in the file's encoding", param="encoding")
    return line
