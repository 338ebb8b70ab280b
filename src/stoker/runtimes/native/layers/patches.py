"""What vision encoders share: cutting an image into patches, and RoPE over their rows and columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.graph.operations import Floats, Matrix
from stoker.portable_math import power
from stoker.runtimes.native.layers.encoder import Encoder

# Given the compiled graph, it turns a tile of [channels, height, width] into the text model's input embeddings.
Encode = Callable[[Encoder, Floats], Floats]


def cut_patches(tile: NDArray[Any], size: int, merge: int = 1, *, channels_last: bool = False) -> NDArray[Any]:
    """Returns a row for each patch. The patches of each square of `merge` by `merge` are adjacent."""
    channels, height, width = tile.shape
    pixels = tile.reshape(channels, height // (size * merge), merge, size, width // (size * merge), merge, size)
    return pixels.transpose(1, 4, 2, 5, *((3, 6, 0) if channels_last else (0, 3, 6))).reshape(-1, channels * size**2)


def patch_positions(tile: Floats, size: int, merge: int = 1) -> NDArray[np.int32]:
    """Returns each patch's row and column, in the order of `cut_patches`."""
    grid = np.indices((tile.shape[1] // size, tile.shape[2] // size), np.int32)
    return np.ascontiguousarray(cut_patches(grid, 1, merge), np.int32)


def add_lookup(graph: Graph, table: Matrix) -> Callable[[Encoder, NDArray[np.int32]], Floats]:
    """Adds a section that reads rows of a table, so that the table need not be in memory before the first image."""
    graph.begin_section()
    graph.input_embeds(graph.zeros(1))  # `Encoder.run` always passes some.
    graph.mark_output(output := graph.embed(table))
    return lambda encoder, rows: encoder.run(output, rows.tolist(), [np.zeros((len(rows), 1), np.float32)]).copy()


def add_patch_rope(graph: Graph, head_size: int, theta: float, axes: tuple[int, int]) -> int:
    """Returns a RoPE table that turns the first half of a head's pairs by one axis, and the rest by the other."""
    pairs, rest = divmod(head_size, 4)
    if rest:
        raise ValueError(f"the vision encoder's head size is {head_size}, but must be a multiple of 4")
    frequencies = np.array([power(theta, -pair / pairs) for pair in range(pairs)] * 2, np.float32)
    return graph.rope_table(frequencies, axes=[axis for axis in axes for _ in range(pairs)])
