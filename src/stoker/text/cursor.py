"""A cursor over bytes that are still arriving.

Its methods are generators that yield until enough bytes have arrived. A parser built on them reads like one over a
complete text, and its result does not depend on how the text was chunked.
"""

import re
import sys
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from stoker.text.formats import marker_parts

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[bytes], object]

CONTROL = b"\xff"  # invalid in UTF-8; precedes a control token's text, to distinguish it from plain text
_SPACE = re.compile(rb"\s*")


class Cursor:
    def __init__(self, controls: frozenset[str]) -> None:
        """`controls` are the parts of markers that the tokenizer has as control tokens."""
        self._controls = controls
        self.data = bytearray()
        self.position = 0
        self.ended = False
        self.cut = False  # the model did not end the reply itself

    def encode(self, marker: str) -> bytes:
        return _encode(marker, self._controls)

    def since(self, start: int) -> bytes:
        return bytes(self.data[start : self.position])

    def next_byte(self) -> Parsing[bytes]:
        """Returns the next byte without consuming it, or b"" at the end."""
        while self.position == len(self.data) and not self.ended:
            yield
        return bytes(self.data[self.position : self.position + 1])

    def skip_byte(self, sink: Sink) -> None:
        """Consumes a byte that has arrived."""
        self._advance(self.position + 1, sink)

    def lookahead(self, parsing: Parsing[T]) -> Parsing[T]:
        """Returns the result of `parsing`, but consumes nothing."""
        start = self.position
        result = yield from parsing
        self.position = start
        return result

    def peek(self, *markers: str) -> Parsing[str | None]:
        """Returns the first of `markers` that comes next."""
        for marker in markers:
            wanted = self.encode(marker)
            while not self.ended and self._ends_within(wanted):
                yield
            if self.data.startswith(wanted, self.position):
                return marker
        return None

    def take(self, *markers: str) -> Parsing[str | None]:
        if found := (yield from self.peek(*markers)):
            self.position += len(self.encode(found))
        return found

    def accept(self, marker: str) -> Parsing[bool]:
        """Consumes all of `marker`, with any whitespace before and within it, or else nothing."""
        start = self.position
        for part in marker_parts(marker):
            yield from self.skip_space()
            if not (yield from self.take(part)):
                self.position = start
                return False
        return True

    def close(self, marker: str) -> Parsing[None]:
        """Consumes whichever parts of a closing marker are present, even a truncated last one."""
        for part in marker_parts(marker):
            if not (yield from self.accept(part)) and self.ended:
                start = self.position
                yield from self.skip_space()
                self.position = len(self.data) if self._ends_within(self.encode(part)) else start

    def span(self, pattern: re.Pattern[bytes], sink: Sink | None = None) -> Parsing[bytes]:
        """Consumes bytes while they match the character class `pattern`."""
        start = self.position
        while (yield from self.next_byte()):
            match = pattern.match(self.data, self.position)
            self._advance(match.end() if match else self.position, sink)
            if self.position < len(self.data):
                break
        return self.since(start)

    def skip_space(self) -> Parsing[bytes]:
        return self.span(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink | None = None, limit: int | None = None) -> Parsing[bool]:
        """Consumes up to the first of `markers`. Returns False if there is none (within `limit` bytes)."""
        encoded = tuple(map(self.encode, markers))
        whole, partial = _patterns(encoded)
        last = sys.maxsize // 2 if limit is None else self.position + limit
        horizon = last + max(map(len, encoded), default=0)
        while True:
            match = (whole if self.ended else partial).search(self.data, self.position, horizon)
            end = match.start() if match else len(self.data)
            if end > last:
                self._advance(last, sink)
                return False
            self._advance(end, sink)
            found = bool(whole.match(self.data, end))
            if found or self.ended:
                return found
            yield

    def _advance(self, end: int, sink: Sink | None) -> None:
        start, self.position = self.position, end
        if sink and end > start:
            sink(self.since(start))

    def _ends_within(self, wanted: bytes) -> bool:
        return len(self.data) - self.position < len(wanted) and wanted.startswith(self.data[self.position :])


@lru_cache(1024)
def _encode(marker: str, controls: frozenset[str]) -> bytes:
    data = marker.encode()
    for control in controls:
        data = data.replace(control.encode(), CONTROL + control.encode())
    return data


@lru_cache(256)
def _patterns(markers: tuple[bytes, ...]) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Returns a pattern for the markers, and one that also matches a marker's prefix at the end of the data."""
    whole = [re.escape(marker) for marker in markers]
    cut = [re.escape(marker[:length]) + rb"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile(b"|".join(whole) or b"(?!)"), re.compile(b"|".join(whole + cut) or b"(?!)")
