"""Choosing an engine: the one that holds most of a prompt, unless it is overloaded.

The engines are not asked what they hold. The router remembers what it has sent to each, as chained hashes.
"""

import itertools
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from stoker.engine_client.registry import EngineHandle
from stoker.wire.messages import GenerateRequest

BLOCK_TOKENS = 32
_MOST_BLOCKS = 1 << 15  # remembered for each engine
# How many more requests than the idlest engine one may have, and still get those whose prefix it holds. A prefix that
# many share is computed elsewhere once and then serves them all, whereas a conversation moves at the full price.
_SHARED_SLACK = 1
_OWN_SLACK = 8


def prefix_keys(request: GenerateRequest, output: Sequence[int] = ()) -> list[int]:
    """One for each whole block, which stands for all tokens up to its end."""
    tokens = [] if request.input_embeds else [*(request.input_ids or ()), *output]
    blocks = zip(*[iter(tokens)] * BLOCK_TOKENS, strict=False)
    salt = hash((request.sampling_params.custom_params or {}).get("cache_salt", ""))
    return list(itertools.accumulate(blocks, lambda key, block: hash((key, block)), initial=salt))[1:]


class Router:
    def __init__(self) -> None:
        # Least recently used first, each with how often a prompt's match has ended at it.
        self._held: defaultdict[EngineHandle, OrderedDict[int, int]] = defaultdict(OrderedDict)
        self._turns = itertools.count()
        self._last_turn: dict[EngineHandle, int] = {}

    def match(self, peer: EngineHandle, keys: list[int]) -> int:
        """How many leading blocks it is thought to hold."""
        held = self._held[peer]
        return bisect_left(keys, True, key=lambda key: key not in held)

    def choose(
        self, peers: Sequence[EngineHandle], keys: list[int], loads: Mapping[Hashable, int], *, sibling: bool = False
    ) -> EngineHandle:
        """A `sibling` is another choice of the prompt before, which does not make its prefix a shared one."""
        idlest = min(loads[peer] for peer in peers)
        matches = {peer: self.match(peer, keys) for peer in peers}

        def overloaded(peer: EngineHandle) -> bool:
            shared = not sibling and matches[peer] and self._held[peer][keys[matches[peer] - 1]]
            full = idlest < peer.registration.max_num_seqs <= loads[peer]
            return full or loads[peer] - idlest > (_SHARED_SLACK if shared else _OWN_SLACK)

        chosen = min(peers, key=lambda p: (overloaded(p), -matches[p], loads[p], self._last_turn.get(p, -1), p.rank))
        self._last_turn[chosen] = next(self._turns)
        if matches[chosen] and not sibling:
            self._held[chosen][keys[matches[chosen] - 1]] += 1
        return chosen

    def remember(self, peer: EngineHandle, keys: list[int]) -> None:
        held, registration = self._held[peer], peer.registration
        for key in reversed(keys):  # so that a block outlives those that follow it
            held.setdefault(key, 0)
            held.move_to_end(key)
        tokens = registration.kv_cache_size_tokens or registration.num_gpu_blocks * registration.prefix_granularity
        # Ours also find on disk what their memory has lost.
        room = _MOST_BLOCKS if peer.offer or tokens <= 0 else min(tokens // BLOCK_TOKENS, _MOST_BLOCKS)
        while len(held) > room:
            held.popitem(last=False)

    def drop(self, peer: EngineHandle) -> None:
        self._held.pop(peer, None)
        self._last_turn.pop(peer, None)
