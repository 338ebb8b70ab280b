"""Decides how much KV memory to request from llama.cpp, which allocates and clears all of it at the start."""

import math
from typing import NamedTuple

from stoker.block_files import BLOCK_TOKENS
from stoker.models.footprint import default_kv_limit
from stoker.options import EngineOptions
from stoker.runtimes.sizing import blocks_for, check_kv_memory

_MAX_SEQS = 256  # llama.cpp's limit
_MIN_SEQS = 2  # one is the scratch sequence
_WEIGHTS_SHARE = 0.8  # of a GPU's free memory; KV and work buffers need the rest


class ByteCosts(NamedTuple):
    block: int
    snapshot: int  # 0 if every layer can truncate
    seq: int  # for each sequence id: a snapshot, plus any recurrent states kept for rollback


class PoolSize(NamedTuple):
    blocks: int
    seqs: int
    context: int
    memory: int  # the kv_memory that reproduces this context


def gpu_layers(layers: int, weight_bytes: int, free: int) -> int:
    """Estimates how many layers fit on the GPUs. The output head counts as one."""
    return min(layers + 1, int((layers + 1) * _WEIGHTS_SHARE * free / max(1, weight_bytes)))


def size_pool(costs: ByteCosts, options: EngineOptions, max_context: int, weight_bytes: int, free: int) -> PoolSize:
    context = options.context or max_context
    usable = 0.75 if costs.snapshot else 1  # the rest is for the prefix cache's snapshots
    min_kv = blocks_for(options.context or BLOCK_TOKENS) * costs.block
    needed = min_kv + _MIN_SEQS * costs.seq
    check_kv_memory(options.context or BLOCK_TOKENS, needed / usable, options.kv_memory or free)
    memory = max(needed, int(usable * (options.kv_memory or min(free // 2, default_kv_limit(weight_bytes)))))
    seqs = _MAX_SEQS
    if costs.seq:
        affordable = min(memory // 2, memory - min_kv) // costs.seq
        seqs = max(_MIN_SEQS, min(affordable, 2 * options.max_running + 1, _MAX_SEQS))
    blocks = (memory - seqs * costs.seq) // costs.block
    enough = blocks_for(max(2 * context, 4096))
    if not options.kv_memory and blocks > enough:
        blocks = enough
        memory = blocks * costs.block + seqs * costs.seq
    return PoolSize(blocks, seqs, min(context, blocks * BLOCK_TOKENS), math.ceil(memory / usable))
