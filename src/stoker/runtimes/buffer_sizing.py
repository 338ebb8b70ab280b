"""The capabilities of a runtime that keeps its states in a `BufferPool`."""

import logging
from collections.abc import Iterable
from pathlib import Path

import xxhash

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Capabilities
from stoker.runtimes.buffers import BLOCK_TOKENS, Layout

log = logging.getLogger(__name__)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_UNSTATED_CONTEXT = 8192


def fit(checkpoint: Checkpoint, options: EngineOptions, layout: Layout, free_memory: int) -> Capabilities:
    """`free_memory` is what the weights have left on the device."""
    stated = (checkpoint.config.get(key) for key in _CONTEXT_KEYS)
    longest = next((value for value in stated if isinstance(value, int) and value > 0), None)
    context = options.context or longest or _UNSTATED_CONTEXT
    if longest and context > longest:
        raise ModelError(f"{checkpoint.config_file}: context {context} is more than the model's {longest} tokens")
    memory = options.kv_memory or max(0, free_memory) // 2
    held = (memory - layout.snapshot_bytes) // (layout.token_bytes * BLOCK_TOKENS) * BLOCK_TOKENS
    if held < (least := options.context or BLOCK_TOKENS):
        needed = -(-least // BLOCK_TOKENS) * BLOCK_TOKENS * layout.token_bytes + layout.snapshot_bytes
        raise ModelError(
            f"a context of {least} tokens needs {format_size(needed)} of KV memory, but there is "
            f"{format_size(memory)}; raise kv_memory or lower context"
        )
    if held < context:
        log.warning(
            "KV memory holds %d tokens, so the context is lowered from %d for %s", held, context, checkpoint.path
        )
    return Capabilities(
        vocab_size=checkpoint.vocab_size,
        context=min(context, held),
        memory=memory,
        block_tokens=BLOCK_TOKENS,
        can_truncate=not layout.recurrent,
    )


def fingerprint(files: Iterable[Path], code: Path, *facts: object) -> str:
    """Of the model's files as they are now, and of the runtime whose folder is `code`."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    digest = xxhash.xxh3_128(repr((stamps, facts)).encode())
    for source in sorted([*Path(__file__).parent.glob("buffer*.py"), *code.glob("*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()
