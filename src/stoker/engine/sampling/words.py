"""The sampler's fields that are text: `bad_words`, and DRY's sequence breakers."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stoker.protocol.sampling import SAMPLER_DEFAULTS, SamplerParams
from stoker.runtimes.sampling import Bitmask, Ids

if TYPE_CHECKING:
    from stoker.engine.vocabulary import Vocabulary


class BadWords:
    """Bans the last token of a word once the output ends with its other tokens, with or without a leading space."""

    def __init__(self, words: Sequence[str], vocabulary: "Vocabulary") -> None:
        texts = {space + (word.lstrip() or word) for word in words for space in ("", " ")}
        spellings = [ids for ids in map(vocabulary.encode, texts) if ids]
        self.longest = max(map(len, spellings), default=0)
        self._always = np.array([ids[0] for ids in spellings if len(ids) == 1], np.int32)
        self._by_previous: dict[int, list[tuple[list[int], int]]] = {}
        for *start, last in spellings:
            if start:
                self._by_previous.setdefault(start[-1], []).append((start, last))

    def banned(self, output: list[int]) -> Ids:
        candidates = self._by_previous.get(output[-1], ()) if output else ()
        completing = [last for start, last in candidates if output[-len(start) :] == start]
        return np.append(self._always, np.array(completing, np.int32)) if completing else self._always


class SequenceBreakers:
    """DRY counts no repetition across a breaker, which may span tokens. It never penalizes a token that holds one."""

    def __init__(self, breakers: Sequence[str], vocabulary: "Vocabulary") -> None:
        self._breakers = {breaker.encode() for breaker in breakers}
        self._pieces = vocabulary.tokens
        self.longest = max(map(len, self._breakers))  # in bytes, and so also in tokens
        self.tokens: Bitmask = vocabulary.containing(self._breakers)

    def length_through_last(self, tokens: list[int]) -> int:
        """Counts the tokens up to the one in which the last breaker ends. Returns 0 if there is no breaker."""
        pieces = [self._pieces[token] or b"\xff" for token in tokens]  # No breaker spans a token without text.
        text = b"".join(pieces)
        ends = [start + len(breaker) for breaker in self._breakers if (start := text.rfind(breaker)) >= 0]
        return bisect_left(list(accumulate(map(len, pieces))), max(ends)) + 1 if ends else 0


class Words(NamedTuple):
    bad_words: BadWords | None = None
    breakers: SequenceBreakers | None = None


def text_field(params: SamplerParams) -> str | None:
    """Returns the name of a field that needs the tokenizer, if there is one."""
    return "bad_words" if params.get("bad_words") else "dry_sequence_breakers" if _breakers(params) else None


def compile_words(params: SamplerParams, vocabulary: "Vocabulary") -> Words:
    words, breakers = params.get("bad_words"), _breakers(params)
    return Words(
        BadWords(words, vocabulary) if words else None, SequenceBreakers(breakers, vocabulary) if breakers else None
    )


def _breakers(params: SamplerParams) -> list[str]:
    given = params.get("dry_sequence_breakers", SAMPLER_DEFAULTS["dry_sequence_breakers"])
    return list(filter(None, given)) if params.get("dry_multiplier") else []
