"""Divides memory between models. KV memory is committed only on use, so the server has to track reservations."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from stoker.errors import EngineError
from stoker.hardware import available_memory
from stoker.models.footprint import POOL_SHARE, Footprint, default_kv_limit
from stoker.models.offload import Offload
from stoker.options import EngineOptions, format_size
from stoker.system import unreclaimable_memory

_ENGINE_BYTES = 112 << 20  # An engine's interpreter and buffers.
_VOCAB_ENTRY_BYTES = 1 << 10  # For each token, in an engine's tokenizer and grammar index.
_MIN_TOKENS = 512
_USEFUL_TOKENS = 16_384
_MAX_CONTEXTS = 8  # Memory beyond this many full contexts is left to other models.
_AMPLE_KV = 256 << 20


class MemoryEstimate(NamedTuple):
    """What a model takes of main memory."""

    name: str
    footprint: Footprint
    options: EngineOptions
    offload: Offload = Offload()

    @property
    def overhead(self) -> int:
        """The bytes that the engines need apart from weights and KV."""
        return self.options.engines * (_ENGINE_BYTES + self.footprint.vocab_size * _VOCAB_ENTRY_BYTES)

    @property
    def fixed(self) -> int:
        """The bytes needed apart from KV. Engines share the mapped weights."""
        return self.footprint.weights - self.offload.weights + self.overhead

    @property
    def pool_share(self) -> float:
        """The part of `kv_memory` that is llama.cpp's cache. The rest holds snapshots, which stay in main memory."""
        return POOL_SHARE if self.footprint.sequence_bytes else 1

    def total(self, kv_memory: int) -> int:
        on_gpu = int(self.offload.kv_share * min(self.offload.kv_room, self.pool_share * kv_memory))
        return self.fixed + self.options.engines * (kv_memory - on_gpu)

    @property
    def lacks_gpu_memory(self) -> bool:
        """True if more free memory on the GPUs would give it more layers there, or a more useful context."""
        wanted = self.options.kv_memory or self.kv_for(_USEFUL_TOKENS)
        return self.offload.has_own_memory and (bool(self.offload.shortage) or 0 < self.offload.kv_room < wanted)

    @property
    def fixed_kv(self) -> int:
        """The most KV bytes that the model takes, or 0 if that depends on the free memory."""
        return self.options.kv_memory or self.footprint.default_kv

    @property
    def least_kv(self) -> int:
        return self.options.kv_memory or self.kv_for(_MIN_TOKENS)

    def kv_for(self, tokens: int) -> int:
        """Returns the KV bytes for the configured context, or else for `tokens`, plus a safety margin."""
        context = self.footprint.required_context(self.options)
        needed = self.footprint.kv_bytes(context or min(tokens, self.footprint.context))
        return (needed + self.footprint.kv_bytes(32)) * (3 if self.options.draft_model else 2) * 5 // 8 or 1


def capacity() -> int:
    """Returns the bytes that would be free without our engines."""
    held = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            held += unreclaimable_memory(child.pid)
    return min(available_memory() + held, psutil.virtual_memory().total)


def choose_kv_memory(estimate: MemoryEstimate, all_models: Sequence[MemoryEstimate], budget: int) -> int:
    """Returns the KV bytes per engine. They depend on which models are offered, not on which are loaded."""
    options = estimate.options
    minimum = estimate.least_kv
    if estimate.total(minimum) > budget:
        raise EngineError(shortage_message(estimate, minimum, budget), code="insufficient_memory")
    if options.kv_memory:
        return options.kv_memory
    half = (budget - estimate.fixed) // (2 * options.engines)
    if estimate.fixed_kv:
        return max(minimum, min(half, estimate.fixed_kv))
    if room := int(estimate.offload.kv_room / estimate.pool_share):
        in_main = 1 - estimate.offload.kv_share * estimate.pool_share
        half = min(room, int(half / in_main)) if in_main else room
    whole_context = estimate.kv_for(estimate.footprint.context)
    if estimate.footprint.preallocates_kv:
        half = min(half, default_kv_limit(estimate.footprint.weights), max(_AMPLE_KV, 2 * whole_context))
    if len(all_models) == 1:
        return max(minimum, half)
    useful = estimate.kv_for(_USEFUL_TOKENS)
    left = budget - sum(one.total(one.fixed_kv) for one in all_models)
    share = left * 3 // (4 * sum(one.options.engines for one in all_models if not one.fixed_kv))
    if share < useful:  # The models cannot all be loaded at once.
        share = max(half // 2, useful)
    ample = max(_AMPLE_KV, _MAX_CONTEXTS * whole_context)
    return max(minimum, min(share, half, ample))


def shortage_message(estimate: MemoryEstimate, kv_memory: int, free: int) -> str:
    total, weights = estimate.total(kv_memory), estimate.fixed - estimate.overhead
    offloaded = (
        f" in addition to {format_size(estimate.offload.weights)} on the GPU" if estimate.offload.weights else ""
    )
    return (
        f"{estimate.name} needs {format_size(total)} of memory{offloaded} "
        f"({format_size(weights)} of weights, {format_size(total - estimate.fixed)} of KV and "
        f"{format_size(estimate.overhead)} to run), but {format_size(max(free, 0))} is available"
    )
