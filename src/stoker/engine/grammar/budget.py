"""Counts a reply's reasoning tokens, and forces the closing marker once the thinking budget is spent."""

import codecs

from stoker.protocol.request import ReasoningMarkers


class ReasoningBudget:
    """Unless the prompt opened the reasoning, the reply must begin with the opening marker. A later one is text."""

    def __init__(self, tokens: int, markers: ReasoningMarkers) -> None:
        self._left = tokens
        self._opening = b"" if markers.opened else markers.open.encode().strip()  # the part that is still expected
        self._started = markers.opened
        self._close = markers.close.encode().strip()
        self._closing = list(markers.closing_ids)
        self._tail = b""
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def forced(self) -> list[int]:
        """The tokens that must come next. There are none in the middle of a UTF-8 character."""
        return self._closing if self._left <= 0 and not self._opening and not self._characters.getstate()[0] else []

    def accept(self, token: int, data: bytes) -> None:
        if self._opening:
            data = data if self._started else data.lstrip()
            self._started |= bool(data)
            if not self._opening.startswith(data[: len(self._opening)]):
                self.drop()
            self._opening = self._opening[len(data) :]
        elif self.forced[:1] == [token]:
            del self._closing[0]
        elif self._closing:
            self._left -= 1
            self._characters.decode(data)
            self._tail = self._tail[-len(self._close) :] + data
            if self._close in self._tail:
                self.drop()

    def drop(self) -> None:
        self._opening, self._closing = b"", []
