"""The shapes of a sequence's state, and the context that fits in memory with them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.block_files import BLOCK_TOKENS
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Capabilities

log = logging.getLogger(__name__)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_DEFAULT_CONTEXT = 8192
_MIN_TOKEN_BYTES = 64  # bounds the prefix cache of a model with only recurrent layers


class Shape(NamedTuple):
    dims: tuple[int, ...]
    dtype: Any
    itemsize: int

    @property
    def size(self) -> int:
        return math.prod(self.dims) * self.itemsize

    def with_tokens(self, tokens: int) -> "Shape":
        return self._replace(dims=(*self.dims[:2], tokens, *self.dims[3:]))


@dataclass(frozen=True)
class StateLayout:
    kv: Sequence[Shape]  # each is [1, heads, 1 token, width]
    recurrent: Sequence[Shape]

    @property
    def token_bytes(self) -> int:
        return max(_MIN_TOKEN_BYTES, sum(shape.size for shape in self.kv))

    @property
    def snapshot_bytes(self) -> int:
        return sum(shape.size for shape in self.recurrent)


def round_up(tokens: int, unit: int = BLOCK_TOKENS) -> int:
    return math.ceil(tokens / unit) * unit


def fit_context(checkpoint: Checkpoint, options: EngineOptions, layout: StateLayout, free_memory: int) -> Capabilities:
    """`free_memory` is what remains on the device after loading the weights."""
    stated = (checkpoint.config.get(key) for key in _CONTEXT_KEYS)
    longest = next((value for value in stated if isinstance(value, int) and value > 0), None)
    context = options.context or longest or _DEFAULT_CONTEXT
    if longest and context > longest:
        raise ModelError(f"{checkpoint.config_file}: context {context} is more than the model's {longest} tokens")
    memory = options.kv_memory or max(0, free_memory) // 2
    held = (memory - layout.snapshot_bytes) // (layout.token_bytes * BLOCK_TOKENS) * BLOCK_TOKENS
    required = options.context or BLOCK_TOKENS
    if held < required:
        needed = round_up(required) * layout.token_bytes + layout.snapshot_bytes
        raise ModelError(
            f"a context of {required} tokens needs {format_size(needed)} of KV memory, but there is "
            f"{format_size(memory)}; raise kv_memory or lower context"
        )
    if held < context:
        message = "KV memory holds %d tokens, so the context is lowered from %d for %s"
        log.warning(message, held, context, checkpoint.path)
    return Capabilities(
        vocab_size=checkpoint.vocab_size,
        context=min(context, held),
        memory=memory,
        block_tokens=BLOCK_TOKENS,
        can_truncate=not layout.recurrent,
    )
