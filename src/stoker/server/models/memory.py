"""Dividing memory between models. KV is touched only as it is used, so what is free does not tell what is promised."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from stoker.errors import EngineError
from stoker.hardware import available_memory
from stoker.models.footprint import Footprint, default_kv_limit
from stoker.options import EngineOptions, format_size

_ENGINE_BYTES = 160 << 20  # an engine's interpreter, buffers and tokenizer
_LEAST_TOKENS = 512
_USEFUL_TOKENS = 16_384
_MOST_CONTEXTS = 8  # KV for more than so many whole contexts is better left to other models
_AMPLE_KV = 256 << 20


class MemoryEstimate(NamedTuple):
    name: str
    footprint: Footprint
    options: EngineOptions

    @property
    def fixed(self) -> int:
        """Engines share the mapped weights."""
        return self.footprint.weights + self.options.engines * _ENGINE_BYTES

    def total(self, kv_memory: int) -> int:
        return self.fixed + self.options.engines * kv_memory

    def kv_for(self, tokens: int) -> int:
        """For the context that was asked for, or else so many tokens; with room for the estimate to be low."""
        needed = self.footprint.kv_bytes(self.options.context or min(tokens, self.footprint.context))
        return (needed + self.footprint.kv_bytes(32)) * (3 if self.options.draft_model else 2) * 5 // 8 or 1

    def with_kv(self, kv_memory: int) -> EngineOptions:
        return replace(self.options, kv_memory=kv_memory)


def capacity() -> int:
    """What would be free without our engines. Their mapped weights are cached files, which count as free already."""
    held = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            usage = child.memory_info()
            held += usage.rss - getattr(usage, "shared", 0)
    return min(available_memory() + held, psutil.virtual_memory().total)


def choose_kv_memory(demand: MemoryEstimate, everyone: Sequence[MemoryEstimate], budget: int) -> int:
    """For each of its engines. It depends on which models are offered, and not on which are loaded."""
    options, spare = demand.options, budget - demand.fixed
    least = options.kv_memory or demand.kv_for(_LEAST_TOKENS)
    if demand.total(least) > budget:
        raise EngineError(shortage(demand, least, budget), code="insufficient_memory")
    if options.kv_memory:
        return options.kv_memory
    half, whole_context = spare // (2 * options.engines), demand.kv_for(demand.footprint.context)
    if demand.footprint.preallocates_kv:
        half = min(half, default_kv_limit(demand.footprint.weights), max(_AMPLE_KV, 2 * whole_context))
    if len(everyone) == 1:
        return max(least, half)
    useful = demand.kv_for(_USEFUL_TOKENS)
    left = budget - sum(one.total(one.options.kv_memory or 0) for one in everyone)
    share = left * 3 // (4 * sum(one.options.engines for one in everyone if not one.options.kv_memory))
    if share < useful:  # they cannot all be loaded at once
        share = max(half // 2, useful)
    ample = max(_AMPLE_KV, _MOST_CONTEXTS * whole_context)
    return max(least, min(share, half, ample))


def shortage(demand: MemoryEstimate, kv_memory: int, free: int) -> str:
    engines = demand.options.engines
    return (
        f"{demand.name} needs {format_size(demand.total(kv_memory))} of memory "
        f"({format_size(demand.footprint.weights)} of weights, {format_size(engines * kv_memory)} of KV and "
        f"{format_size(engines * _ENGINE_BYTES)} to run), but {format_size(max(free, 0))} is available"
    )
