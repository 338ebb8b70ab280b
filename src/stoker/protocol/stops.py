"""Finds stop strings in a stream, in linear time. A match in UTF-8 bytes always covers whole characters."""

from array import array
from collections.abc import Iterable


class _Pattern:
    """Knuth-Morris-Pratt for one string. The table is built only as far as a match has reached."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.data = text.encode()
        self._fallback = array("I", [0, 0])  # For each matched length, this is the next shorter match.

    def feed(self, matched: int, data: bytes) -> tuple[int, int | None]:
        """Returns the length now matched, and where the first whole match starts, which may be before `data`."""
        start = None
        for end, byte in enumerate(data, 1):
            matched = self._advance(matched, byte)
            if matched == len(self._fallback):
                self._fallback.append(self._advance(self._fallback[-1], byte))
            if matched == len(self.data):
                start = end - matched if start is None else start
                matched = self._fallback[matched]
        return matched, start

    def _advance(self, matched: int, byte: int) -> int:
        while matched and self.data[matched] != byte:
            matched = self._fallback[matched]
        return matched + (self.data[matched] == byte)


class StopScanner:
    """Passes bytes through, and holds back only a tail that could still become a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._patterns = [_Pattern(stop) for stop in dict.fromkeys(stops) if stop]
        self._matched = [0] * len(self._patterns)
        self._held = bytearray()
        self.match: str | None = None

    def for_another_stream(self) -> "StopScanner":
        """The new scanner shares this one's tables, so the two must not be fed at the same time."""
        other = StopScanner(())
        other._patterns = self._patterns
        other._matched = [0] * len(self._patterns)
        return other

    def feed(self, data: bytes, *, armed: bool = True) -> bytes:
        """Returns the bytes that are safe to show. If `armed`, a stop string sets `match` and ends the stream."""
        if not self._patterns:
            return data
        starts = []
        for index, pattern in enumerate(self._patterns):
            if self._matched[index] or pattern.data[0] in data:
                self._matched[index], start = pattern.feed(self._matched[index], data)
                if start is not None:
                    starts.append((start, pattern.text))
        self._held += data
        if starts and armed:
            start, self.match = min(starts)
            del self._held[len(self._held) - len(data) + start :]
            return self.flush()
        return self._release(len(self._held) - max(self._matched))

    def flush(self) -> bytes:
        """Returns the held bytes. No stop string can span a flush."""
        self._matched = [0] * len(self._patterns)
        return self._release(len(self._held))

    def _release(self, count: int) -> bytes:
        released = bytes(self._held[:count])
        del self._held[:count]
        return released
