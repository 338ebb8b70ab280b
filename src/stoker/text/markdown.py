"""Follows streamed Markdown closely enough to tell whether a marker is quoted in code."""

import re

_MAX_LINE = 256  # bytes of a line's start that are kept
_BACKTICKS = re.compile(rb"`+")
_INDENTED = re.compile(rb" {4}| *\t")
# Models also open a fence at the end of a line of text.
_OPENING_FENCE = re.compile(rb"\s*(~{3,}).*|\s*(`{3,})[^`]*|[^`]*(`{3,})\w*\s*")


class MarkdownTracker:
    def __init__(self) -> None:
        self.last_byte = b"\n"
        self._line = b""
        self._fence = b""  # that of the open code block
        self._in_span = False

    @property
    def begins_line(self) -> bool:
        return not self._line.strip()

    @property
    def in_code(self) -> bool:
        """Whether the text ends in a fenced block, an indented line or inline code."""
        return bool(self._fence or self._in_span or _INDENTED.match(self._line))

    def feed(self, data: bytes) -> None:
        for index, text in enumerate(data.split(b"\n")):
            if index:
                self._end_line()
            runs = len(_BACKTICKS.findall(text)) - (self.last_byte == text[:1] == b"`")
            self._in_span ^= runs % 2 == 1
            self._line = (self._line + text)[:_MAX_LINE]
            self.last_byte = text[-1:] or self.last_byte

    def _end_line(self) -> None:
        line = self._line.strip()
        if self._fence:
            self._in_span = False
            if line.startswith(self._fence) and not line.strip(self._fence):
                self._fence = b""
        elif opening := _OPENING_FENCE.fullmatch(line):
            self._fence = b"".join(opening.groups(b""))
        elif not line:
            self._in_span = False
        self._line, self.last_byte = b"", b"\n"
