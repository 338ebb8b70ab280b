"""An index from the last few tokens of a context to the place where they were last seen."""

from array import array
from collections.abc import Sequence

import numpy as np

_ORDERS = (1, 2, 4, 8)
MAX_ORDER = _ORDERS[-1]
_MIXER = 0x9E3779B1


def context_hashes(tokens: Sequence[int]) -> list[int]:
    """Returns a hash for each n-gram that ends the tokens, shortest first."""
    hashes = []
    value = 0
    for order, token in enumerate(reversed(tokens[-MAX_ORDER:]), 1):
        value = (value + token + 1) * _MIXER & 0xFFFFFFFF
        if order in _ORDERS:
            hashes.append(value)
    return hashes


class NgramIndex:
    """A fixed table whose newer entries overwrite older ones, so what it finds must be checked against the tokens."""

    def __init__(self, capacity: int) -> None:
        bits = (2 * len(_ORDERS) * capacity).bit_length()
        self.tokens = array("I")
        self._shift = 32 - bits
        self._positions = np.zeros(1 << bits, np.int32)

    def append(self, token: int, hashes: list[int]) -> None:
        """`hashes` are those of the tokens so far."""
        for value in hashes:
            self._positions[value >> self._shift] = len(self.tokens)
        self.tokens.append(token)

    def extend(self, tokens: Sequence[int]) -> None:
        """Adds a text whose n-grams do not extend back into earlier ones."""
        start = len(self.tokens)
        self.tokens.extend(tokens)
        values = np.array(tokens, np.uint32)
        hashes = np.zeros(len(tokens), np.uint32)
        for order in range(1, min(MAX_ORDER + 1, len(tokens))):
            hashes = (hashes[1:] + values[:-order] + 1) * np.uint32(_MIXER)
            if order in _ORDERS:
                self._positions[hashes >> self._shift] = np.arange(start + order, len(self.tokens))

    def candidates(self, hashes: list[int]) -> list[int]:
        """Returns the positions of tokens that may have followed such a context, longest n-gram first."""
        return [position for value in reversed(hashes) if (position := self._positions.item(value >> self._shift))]
