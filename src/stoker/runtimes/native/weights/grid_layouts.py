"""Moves the bits of IQ1, IQ2 and IQ3 blocks to where `csrc/common/grid_formats.h` reads them. No block changes size.

A "group" is 32 weights. Arrays are [block][group], or [block][group][entry of the grid].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Blocks = NDArray[np.uint8]
Fields = NDArray[np.integer[Any]]

# For each byte of eight signs, the word that has them in the lowest bit of each weight's nibble.
_SPREAD = np.array([sum((byte >> i & 1) << (i % 4 * 8 + i // 4 * 4) for i in range(8)) for byte in range(256)], "<u4")
_SPREAD_EVEN = _SPREAD[[seven | seven.bit_count() % 2 << 7 for seven in range(128)]]


def _fields(blocks: Blocks, start: int, stop: int, kind: str = "u1") -> Fields:
    return np.ascontiguousarray(blocks[:, start:stop]).view(kind).reshape(len(blocks), 8, -1)


def _split(words: Fields, bits: int) -> list[Fields]:
    return [words >> bits * i & (1 << bits) - 1 for i in range(4)]


def _each(fields: Fields) -> list[Fields]:
    return [fields[..., i] for i in range(fields.shape[-1])]


def _merge(parts: list[Fields], bits: int) -> Fields:
    merged = np.zeros(parts[0].shape, "<u4")
    for i, part in enumerate(parts):
        merged |= part.astype("<u4", copy=False) << bits * i
    return merged


def _join(*fields: Fields) -> Blocks:
    return np.concatenate([np.ascontiguousarray(one).reshape(len(one), -1).view(np.uint8) for one in fields], axis=1)


def _signs(signs: Fields) -> Fields:
    return _merge([_SPREAD.take(eight) for eight in _each(signs)], 1)


def _even_signs(sevens: list[Fields], spare_nibble: Fields) -> Fields:
    return _merge([_SPREAD_EVEN.take(seven) for seven in sevens], 1) ^ spare_nibble << 28


def _ten_bit_indices(low: Fields, high: list[Fields], spare_byte: Fields) -> tuple[Fields, Fields]:
    *three, last = (byte | (bits & 3).astype("<u2") << 8 for byte, bits in zip(_each(low), high, strict=True))
    return _merge([*three, spare_byte >> 6], 10), _merge([last, spare_byte], 10).astype("<u2")


def _iq3_s(blocks: Blocks) -> Blocks:
    return _join(blocks[:, :74], _signs(_fields(blocks, 74, 106)), blocks[:, 106:])


def _iq3_xxs(blocks: Blocks) -> Blocks:
    (words,) = _each(_fields(blocks, 66, 98, "<u4"))
    return _join(blocks[:, :66], _even_signs(_split(words, 7), words >> 28))


def _iq2_s(blocks: Blocks) -> Blocks:
    indices = _ten_bit_indices(_fields(blocks, 2, 34), _split(blocks[:, 66:74], 2), blocks[:, 74:])
    return _join(blocks[:, :2], *indices, _signs(_fields(blocks, 34, 66)))


def _iq2_xs(blocks: Blocks) -> Blocks:
    entries = _fields(blocks, 2, 66, "<u2")
    signs = _even_signs(_each(entries >> 9), _merge(_each(entries >> 8 & 1), 1))
    return _join(blocks[:, :2], entries.astype(np.uint8), signs, blocks[:, 66:])


def _iq2_xxs(blocks: Blocks) -> Blocks:
    indices, words = _each(_fields(blocks, 2, 66, "<u4"))
    return _join(blocks[:, :2], indices, _even_signs(_split(words, 7), words >> 28))


def _iq1_m(blocks: Blocks) -> Blocks:
    high = _split(_fields(blocks, 32, 48, "<u2")[..., 0], 4)
    spare_byte = _merge([bits >> 2 & 1 for bits in high] + [bits >> 3 for bits in high], 1)
    quarters = _each(np.ascontiguousarray(blocks[:, 48:]).view("<u2"))  # Each has a nibble of the block's scale.
    scales = [scale for quarter in quarters for scale in _split(quarter, 3)]
    return _join(
        _merge([quarter >> 12 for quarter in quarters], 4).astype("<u2"),
        _merge([scale >> 2 for scale in scales], 1).astype("<u2"),
        _merge([scale & 3 for scale in scales], 2),
        *_ten_bit_indices(_fields(blocks, 0, 32), high, spare_byte),
    )


def _iq1_s(blocks: Blocks) -> Blocks:
    (words,) = _each(_fields(blocks, 34, 50, "<u2"))
    high = _split(words, 3)
    spare_byte = _merge([*(bits >> 2 for bits in high), words >> 12], 1)
    return _join(blocks[:, :2], *_ten_bit_indices(_fields(blocks, 2, 34), high, spare_byte))


GRID_RECODERS: dict[str, Callable[[Blocks], Blocks]] = {
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ2_S": _iq2_s,
    "IQ2_XS": _iq2_xs,
    "IQ2_XXS": _iq2_xxs,
    "IQ1_M": _iq1_m,
    "IQ1_S": _iq1_s,
}
