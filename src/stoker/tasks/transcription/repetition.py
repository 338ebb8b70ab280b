"""Measures how repetitive a text is, by how well DEFLATE would compress it.

Whisper's reference calls zlib, whose output differs between builds such as zlib-ng. The ratio decides whether a window
is sampled again, so it is estimated here in integers, and is the same on every machine.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator

_MIN_MATCH, _MAX_MATCH = 3, 258
_END_OF_BLOCK = 256
_FRAMING_BYTES = 6  # zlib's header and checksum
# A block's own Huffman codes take about this many bits to describe, and this many more for each symbol.
_TABLE_BITS, _SYMBOL_BITS = 120, 4


def compression_ratio(text: str) -> float:
    data = text.encode()
    symbols, distances = Counter([_END_OF_BLOCK]), Counter[int]()
    extra_bits = 0
    for position, length, distance in _matches(data):
        if distance:
            length_code, length_bits = _code(length - _MIN_MATCH, 3)
            distance_code, distance_bits = _code(distance - 1, 2)
            symbols[_END_OF_BLOCK + 1 + length_code] += 1
            distances[distance_code] += 1
            extra_bits += length_bits + distance_bits
        else:
            symbols[data[position]] += 1
    fixed = 5 * distances.total() + sum(count * _fixed_bits(symbol) for symbol, count in symbols.items())
    tables = _TABLE_BITS + _SYMBOL_BITS * (len(symbols) + len(distances))
    dynamic = tables + _huffman_bits(symbols.values()) + _huffman_bits(distances.values())
    return len(data) / (_FRAMING_BYTES + (min(fixed, dynamic) + extra_bits + 10) // 8)


def _matches(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields the position, length and distance of each longest match. A literal has the distance 0."""
    position = 0
    while position < len(data):
        length, distance = 1, 0
        for longer in range(_MIN_MATCH, min(_MAX_MATCH, len(data) - position) + 1):
            if (found := data.rfind(data[position : position + longer], 0, position + longer - 1)) < 0:
                break
            length, distance = longer, position - found
        yield position, length, distance
        position += length


def _code(value: int, leading_bits: int) -> tuple[int, int]:
    """A code stands for a value's leading bits. Returns it, and the number of bits that follow it."""
    rest = max(0, value.bit_length() - leading_bits)
    return (rest << leading_bits - 1) + (value >> rest), rest


def _fixed_bits(symbol: int) -> int:
    return 7 if symbol >= _END_OF_BLOCK else 8 if symbol < 144 else 9


def _huffman_bits(counts: Iterable[int]) -> int:
    heap, bits = sorted(counts), 0
    while len(heap) > 1:
        joined = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, joined)
        bits += joined
    return bits
