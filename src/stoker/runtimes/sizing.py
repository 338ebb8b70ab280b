"""Counts KV blocks, and reports a context that does not fit, in the same words for every runtime."""

import logging

from stoker._kernels import BLOCK_TOKENS
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.options import format_size

log = logging.getLogger(__name__)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def check_context(checkpoint: Checkpoint, context: int, limit: int) -> None:
    if context > limit:
        raise ModelError(f"{checkpoint.config_file}: context {context} is more than the model's {limit} tokens")


def check_kv_memory(tokens: int, needed: float, memory: int, detail: str = "") -> None:
    if needed > memory:
        raise ModelError(
            f"a context of {tokens} tokens needs {format_size(int(needed))} of KV memory, but there is "
            f"{format_size(memory)}{detail}; raise kv_memory or lower context"
        )


def lower_context(checkpoint: Checkpoint, context: int, held: int) -> int:
    """Returns the context, or with a warning, the fewer tokens that KV memory holds."""
    if held < context:
        message = "KV memory holds %d tokens, so the context is lowered from %d for %s"
        log.warning(message, held, context, checkpoint.path)
    return min(context, held)
