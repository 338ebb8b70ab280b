"""Incremental UTF-8 decoding."""

import codecs


class Utf8Stream:
    """Never splits a character. The joined output equals `bytes.decode(errors="replace")` of the input."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def feed(self, data: bytes, *, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self._length += len(text)
        return text

    def offset_of(self, data: bytes) -> int:
        """Returns the index of the character in which `data` would begin, if it were fed next."""
        unfinished = self._decoder.getstate()[0]
        if not unfinished or not data:
            return self._length
        return self._length + len((unfinished + data[:1]).decode(errors="replace")) - 1
