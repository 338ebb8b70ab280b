"""Finds stop strings in a stream, in linear time. A match in UTF-8 bytes always covers whole characters."""

from collections.abc import Iterable


class _Matcher:
    """Knuth-Morris-Pratt for one string. The table is built only as far as a match has reached."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.pattern = text.encode()
        self.matched = 0
        self._fallback = [0, 0]  # For each matched length, this is the next shorter match.

    def feed(self, data: bytes) -> int | None:
        """Returns where the first whole match starts in `data`. That is negative if it began in earlier data."""
        if not self.matched and self.pattern[0] not in data:
            return None
        start = None
        for end, byte in enumerate(data, 1):
            self.matched = self._advance(self.matched, byte)
            if self.matched == len(self._fallback):
                self._fallback.append(self._advance(self._fallback[-1], byte))
            if self.matched == len(self.pattern):
                start = end - self.matched if start is None else start
                self.matched = self._fallback[self.matched]
        return start

    def _advance(self, matched: int, byte: int) -> int:
        while matched and self.pattern[matched] != byte:
            matched = self._fallback[matched]
        return matched + (self.pattern[matched] == byte)


class StopScanner:
    """Passes bytes through, and holds back only a tail that could still become a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._matchers = [_Matcher(stop) for stop in dict.fromkeys(stops) if stop]
        self._held = bytearray()
        self.match: str | None = None

    def feed(self, data: bytes, *, armed: bool = True) -> bytes:
        """Returns the bytes that are safe to show. If `armed`, a stop string sets `match` and ends the stream."""
        if not self._matchers:
            return data
        starts = [(start, matcher.text) for matcher in self._matchers if (start := matcher.feed(data)) is not None]
        self._held += data
        if starts and armed:
            start, self.match = min(starts)
            del self._held[len(self._held) - len(data) + start :]
            return self.flush()
        return self._release(len(self._held) - max(matcher.matched for matcher in self._matchers))

    def flush(self) -> bytes:
        """Returns the held bytes. No stop string can span a flush."""
        for matcher in self._matchers:
            matcher.matched = 0
        return self._release(len(self._held))

    def _release(self, count: int) -> bytes:
        released = bytes(self._held[:count])
        del self._held[:count]
        return released
