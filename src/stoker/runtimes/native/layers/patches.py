"""What vision encoders share: cutting an image into patches, and attention with RoPE over their rows and columns."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.graph.operations import Floats, Matrix
from stoker.portable_math import power
from stoker.runtimes.native.layers.encoder import Encoder

# Given the compiled graph, it turns a tile of [channels, height, width] into the text model's input embeddings.
Encode = Callable[[Encoder, Floats], Floats]


def cut_patches(tile: Floats, size: int, merge: int = 1, *, channels_last: bool = False) -> Floats:
    """Returns a row for each patch. The patches of each square of `merge` by `merge` are adjacent."""
    channels, height, width = tile.shape
    pixels = tile.reshape(channels, height // (size * merge), merge, size, width // (size * merge), merge, size)
    return pixels.transpose(1, 4, 2, 5, *((3, 6, 0) if channels_last else (0, 3, 6))).reshape(-1, channels * size**2)


def patch_positions(tile: Floats, size: int, merge: int = 1) -> NDArray[np.int32]:
    """Returns each patch's row and column, in the order of `cut_patches`."""
    grid = np.indices((tile.shape[1] // size, tile.shape[2] // size), np.int32)
    return np.ascontiguousarray(cut_patches(grid, 1, merge), np.int32)  # type: ignore[arg-type]


def add_lookup(graph: Graph, table: Matrix) -> Callable[[Encoder, NDArray[np.int32]], Floats]:
    """Adds a section that reads rows of a table, so that the table need not be in memory before the first image."""
    graph.begin_section()
    graph.input_embeds(graph.zeros(1))  # `Encoder.run` always passes some.
    graph.mark_output(output := graph.embed(table))
    return lambda encoder, rows: encoder.run(output, rows.tolist(), [np.zeros((len(rows), 1), np.float32)]).copy()


class PatchAttention:
    """Bidirectional attention whose RoPE turns the first half of the pairs by one axis, and the rest by the other."""

    def __init__(self, graph: Graph, heads: int, head_size: int, theta: float, axes: tuple[int, int]) -> None:
        if head_size % 4:
            raise ValueError(f"the vision encoder's head size is {head_size}, but must be a multiple of 4")
        self._graph = graph
        self._heads = range(heads)
        self._size = head_size
        self._padded = head_size + -head_size % 16  # The kernels need a multiple of 16.
        self._cache = graph.kv_cache(heads, self._padded, 16)
        pairs = head_size // 4
        frequencies = np.array([power(theta, -pair / pairs) for pair in range(pairs)] * 2, np.float32)
        self._table = graph.rope_table(frequencies, axes=[axis for axis in axes for _ in range(pairs)])

    def pad(self, x: int, quarters: Sequence[int] = ()) -> int:
        """Pads each head with zeros. `quarters` reorders its dimensions first."""
        size, padding = self._size, self._padded - self._size
        if not padding and not quarters:
            return x
        runs = [(quarter * size // 4, size // 4) for quarter in quarters] or [(0, size)]
        zeros = [(self._graph.zeros(padding), 0, padding)] if padding else []
        heads = ([(x, head * size + first, count) for first, count in runs] + zeros for head in self._heads)
        return self._graph.concat([part for head in heads for part in head])

    def normalize(self, padded: int, weight: Floats, epsilon: float) -> int:
        """Applies an RMS norm to each head. Its weight and epsilon make up for the zeros in the mean."""
        share = self._size / self._padded
        weight = np.pad(weight * np.float32(math.sqrt(share)), (0, self._padded - self._size))
        return self._graph.rms_norm(padded, weight, epsilon * share)

    def attend(self, q: int, k: int, v: int, scale: float) -> int:
        """Takes padded heads, and returns unpadded ones."""
        graph = self._graph
        graph.store_kv(self._cache, graph.rope(k, self._table, self._padded), v)
        attended = graph.attention(self._cache, graph.rope(q, self._table, self._padded), scale)
        if self._padded == self._size:
            return attended
        return graph.concat([(attended, head * self._padded, self._size) for head in self._heads])
