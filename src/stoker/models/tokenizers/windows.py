"""Tokenizes a long text in overlapping windows, since a tokenizer takes hundreds of bytes for each character.

The ids are those of the whole text. Cutting a text changes the tokens near the cut, so two windows are joined in the
middle of their overlap, and only at tokens on which both agree. For BPE that is enough even inside a word, because a
sequence of tokens is a word's encoding if each adjacent pair is the encoding of its own text.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stoker.errors import RequestError

WINDOW = 1 << 16  # characters
OVERLAP = 1 << 11
MAX_WINDOW_BYTES = 1 << 20
MIN_SHARED = 4
_MAX_SHIFT = 256  # In a run of one character, windows agree only if they start a whole number of tokens apart.
_WORD_END = re.compile(r"\S(?=[ \n])")


@dataclass
class Windows:
    text: str
    encode: Callable[[str], list[int]]
    shared_in_word: int | None  # the tokens that windows must share to be joined inside a word; None forbids that
    name: str  # the field to name in errors

    def __iter__(self) -> Iterator[list[int]]:
        """Yields the ids in parts."""
        start, end = 0, self._end_after(0)
        ids = self._encode(start, end)
        head: list[int] = []  # the first ids of this window, for which the window before has yielded its own
        while end < len(self.text):
            next_end = self._end_after(end)
            if joint := self._join(ids, end, next_end):
                start, dropped, next_head, next_ids = joint
                yield ids[len(head) : len(ids) - dropped]
                head, ids = next_head, next_ids
            else:
                ids = self._encode(start, next_end)
                if ids[: len(head)][-MIN_SHARED:] != head[-MIN_SHARED:]:
                    raise self._too_long()
            end = next_end
        yield ids[len(head) :]

    def _join(self, ids: list[int], end: int, next_end: int) -> tuple[int, int, list[int], list[int]] | None:
        """Returns the next window's start, how many of `ids` to drop, the next window's ids to skip, and all its ids.

        The overlap is encoded alone. It ends where this window does and starts where the next one does, so its ids
        can be compared with both without offsets, which a normalizer would blur.
        """
        shared = MIN_SHARED if _WORD_END.match(self.text, end - 1) else self.shared_in_word
        if shared is None or _needs_earlier_text(self.text[end - OVERLAP // 2 : end - OVERLAP // 4]):
            return None
        for start in range(end - OVERLAP, end - OVERLAP + _MAX_SHIFT):
            alone = self._encode(start, end)
            joint = len(alone) // 4 + shared
            dropped = len(alone) - joint
            if dropped < MIN_SHARED:
                return None
            if alone[joint - shared :] == ids[-(dropped + shared) :]:
                next_ids = self._encode(start, next_end)
                return (start, dropped, alone[:joint], next_ids) if next_ids[:joint] == alone[:joint] else None
        return None

    def _end_after(self, start: int) -> int:
        """Prefers the end of a word. Never ends in a run whose later characters can change how it is split."""
        text, end = self.text, start + WINDOW
        if word := _WORD_END.search(text, end, end + OVERLAP):
            return word.end()
        for index in range(end, min(len(text), end + MAX_WINDOW_BYTES)):
            last = text[index]
            if not (last.isspace() or last.istitle() or unicodedata.combining(last)) or _WORD_END.match(text, index):
                return index + 1
        return min(len(text), end + MAX_WINDOW_BYTES)

    def _encode(self, start: int, end: int) -> list[int]:
        window = self.text[start:end]
        if len(window.encode()) > MAX_WINDOW_BYTES:
            raise self._too_long()
        return self.encode(window)

    def _too_long(self) -> RequestError:
        limit = f"about {MAX_WINDOW_BYTES >> 20} MiB"
        message = f"Invalid {self.name}: it has a word or a run of white space of over {limit}, too long to tokenize"
        return RequestError(message, param=self.name, code="request_too_large")


def _needs_earlier_text(run: str) -> bool:
    """Returns whether a pre-tokenizer's state in this run can depend on how it began, without its tokens showing it.

    Numerals are split in threes, marks and slashes join what they follow, and some letters count as either case.
    """
    if run.isnumeric():
        return not run.isascii()
    return all(one in "/\r\n" or (not one.isascii() and unicodedata.category(one)[0] in "LM") for one in run)
