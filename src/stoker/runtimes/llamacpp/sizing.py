"""How much memory to ask of llama.cpp, which allocates and clears all of it at the start."""

import math
from typing import NamedTuple

from stoker.block_files import BLOCK_TOKENS
from stoker.errors import ModelError
from stoker.models.footprint import default_kv_limit
from stoker.options import EngineOptions, format_size

_MOST_LANES = 256  # llama.cpp's limit
_FEWEST_LANES = 2  # one is for scratch work
_WEIGHTS_SHARE = 0.8  # of a GPU's free memory; KV and work buffers need the rest


class Costs(NamedTuple):
    """In bytes."""

    page: int
    snapshot: int  # 0 if every layer can rewind
    lane: int  # more than a snapshot, if recurrent layers keep states to roll back to


class Layout(NamedTuple):
    pages: int
    lanes: int
    context: int
    memory: int  # the kv_memory that gives this context again


def gpu_layers(layers: int, weight_bytes: int, free: int) -> int:
    """As many as are likely to fit. The output head counts as one."""
    return min(layers + 1, int((layers + 1) * _WEIGHTS_SHARE * free / max(1, weight_bytes)))


def lay_out(costs: Costs, options: EngineOptions, longest: int, weight_bytes: int, free: int) -> Layout:
    context = options.context or longest
    # The cache's snapshots take up to a third as much again as the pages and lanes.
    usable = 0.75 if costs.snapshot else 1
    least = -(-(options.context or BLOCK_TOKENS) // BLOCK_TOKENS) * costs.page
    needed = least + _FEWEST_LANES * costs.lane
    limit = options.kv_memory or free
    if needed > usable * limit:
        raise ModelError(
            f"a context of {options.context or BLOCK_TOKENS} tokens needs {format_size(int(needed / usable))} of KV "
            f"memory, but there is {format_size(limit)}; raise kv_memory or lower context"
        )
    memory = max(needed, int(usable * (options.kv_memory or min(free // 2, default_kv_limit(weight_bytes)))))
    lanes = _MOST_LANES
    if costs.lane:
        affordable = min(memory // 2, memory - least) // costs.lane
        lanes = max(_FEWEST_LANES, min(affordable, 2 * options.max_running + 1, _MOST_LANES))
    pages = (memory - lanes * costs.lane) // costs.page
    if not options.kv_memory and pages > (enough := -(-max(2 * context, 4096) // BLOCK_TOKENS)):
        pages, memory = enough, enough * costs.page + lanes * costs.lane
    return Layout(pages, lanes, min(context, pages * BLOCK_TOKENS), math.ceil(memory / usable))
