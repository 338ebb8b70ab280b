"""What a fuzz target consists of, and a mutator that keeps a JSON or msgpack document well-formed."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

_NUMBERS = [0, 1, -1, 2, 3, 32, 2**31, 2**32 - 1, 2**63 - 1, -(2**63), 2**64 - 1, 0.0, 0.5, 1e308, math.inf, math.nan]
_VALUES = [*_NUMBERS, None, True, False, "", "a", "\0", "..", "x" * 300, [], [[]], [0], [None], ["a"], {}, {"a": {}}]


class Target(NamedTuple):
    check: Callable[[bytes], object]  # It raises if the parser breaks its contract on this input.
    seeds: Sequence[bytes]
    words: Sequence[bytes] = ()  # The fuzzer inserts these into inputs.
    codec: ModuleType | None = None  # `msgspec.json` or `msgspec.msgpack`, if an input is one such document


def mutate_document(codec, data, random):
    """Deletes one value, or replaces it with an odd one or a copy of another. Raises if `data` does not decode."""
    root = [codec.decode(data)]
    places = list(_places(root))
    (parent, key), (other, other_key) = random.choice(places), random.choice(places)
    if parent is not root and random.random() < 0.15:
        del parent[key]
    else:
        parent[key] = random.choice([*_VALUES, *[codec.decode(codec.encode(other[other_key]))] * 4])
    return codec.encode(root[0])


def _places(parent):
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        yield parent, key
        if isinstance(value, dict | list):
            yield from _places(value)
