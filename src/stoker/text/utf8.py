"""Incremental UTF-8 decoding."""

import codecs


class Utf8Stream:
    """Never splits a character. The joined output equals `bytes.decode(errors="replace")` of the input."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._length = 0

    def feed(self, data: bytes, *, final: bool = False) -> str:
        data = self._unfinished + data
        text, consumed = codecs.utf_8_decode(data, "replace", final)
        self._unfinished = data[consumed:]
        self._length += len(text)
        return text

    def offset_of(self, data: bytes) -> int:
        """Returns the index of the character in which `data` would begin, if it were fed next."""
        if not self._unfinished or not data:
            return self._length
        return self._length + len((self._unfinished + data[:1]).decode(errors="replace")) - 1
