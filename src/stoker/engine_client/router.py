"""Cache-aware routing: a request goes to the engine that holds most of its prompt, unless that one is overloaded.

The engines are not asked what they hold. The router remembers the keys of the blocks that it has sent to each.
"""

import itertools
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

import xxhash

from stoker.block_files import BLOCK_TOKENS, block_keys
from stoker.engine_client.registry import EngineHandle, Loads
from stoker.protocol.request import EngineRequest, GenerationRequest

_MAX_BLOCKS = 1 << 15  # for each engine
# An engine gets the requests whose prefix it holds while it has at most this many more than the idlest one. A shared
# prefix is computed only once on another engine, whereas each conversation that moves must be prefilled again.
_SHARED_SLACK = 1
_UNSHARED_SLACK = 8


def prefix_keys(request: EngineRequest, more_ids: Sequence[int] = ()) -> list[bytes]:
    """Returns the key of each whole block of the request's tokens, followed by `more_ids`."""
    if not isinstance(request, GenerationRequest) or request.input_embeds:
        return []
    media = [(first, last, image.hash) for image in request.images for first, last in image.offsets]
    if request.audio is not None:  # Every window has the same placeholders.
        media.append((0, 0, xxhash.xxh3_64_intdigest(request.audio.tobytes())))
    return block_keys([*request.prompt_ids, *request.output_ids, *more_ids], request.prefix_salt, media)


class Router:
    def __init__(self) -> None:
        # Each engine's keys are in LRU order. A key's value counts the prompts whose match ended there.
        self._held: defaultdict[EngineHandle, OrderedDict[bytes, int]] = defaultdict(OrderedDict)
        self._ticks = itertools.count()
        self._last_chosen: dict[EngineHandle, int] = {}

    def match(self, engine: EngineHandle, keys: list[bytes]) -> int:
        """Returns how many leading blocks the engine probably holds."""
        held = self._held[engine]
        return bisect_left(keys, True, key=lambda key: key not in held)

    def choose(
        self, engines: list[EngineHandle], keys: list[bytes], loads: Loads, sibling: bool = False
    ) -> EngineHandle:
        """A `sibling` is another choice of the previous request, so it does not make that prefix count as shared."""
        idlest = min(loads[engine] for engine in engines)
        matches = {engine: self.match(engine, keys) for engine in engines}

        def preference(engine: EngineHandle) -> tuple[int, ...]:
            shared = not sibling and matches[engine] and self._held[engine][keys[matches[engine] - 1]]
            full = idlest < engine.spec.max_running <= loads[engine]
            overloaded = full or loads[engine] - idlest > (_SHARED_SLACK if shared else _UNSHARED_SLACK)
            return overloaded, -matches[engine], loads[engine], self._last_chosen.get(engine, -1), engine.rank

        chosen = min(engines, key=preference)
        self._last_chosen[chosen] = next(self._ticks)
        if matches[chosen] and not sibling:
            self._held[chosen][keys[matches[chosen] - 1]] += 1
        return chosen

    def remember(self, engine: EngineHandle, keys: list[bytes]) -> None:
        held = self._held[engine]
        for key in reversed(keys):  # In this order, a block is evicted after those that follow it.
            held.setdefault(key, 0)
            held.move_to_end(key)
        # A Stoker engine's disk cache holds more than its memory.
        unbounded = engine.info or engine.spec.kv_tokens <= 0
        capacity = _MAX_BLOCKS if unbounded else min(engine.spec.kv_tokens // BLOCK_TOKENS, _MAX_BLOCKS)
        while len(held) > capacity:
            held.popitem(last=False)

    def drop(self, engine: EngineHandle) -> None:
        self._held.pop(engine, None)
        self._last_chosen.pop(engine, None)
