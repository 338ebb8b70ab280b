"""Lays out GGUF's quantization blocks in the strips that the kernels read (see `csrc/common/constants.h`)."""

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import STRIP_ROWS
from stoker.models.tensors import QUANT_BLOCKS
from stoker.runtimes.native.weights.grid_layouts import GRID_RECODERS

# The fields of each quantization block, as (bytes, bytes that stay together when rows are interleaved).
_FIELDS = {
    "F32": [(4, 4)],
    "F16": [(2, 2)],
    "BF16": [(2, 2)],
    "Q8_0": [(2, 2), (32, 4)],
    "Q4_0": [(2, 2), (16, 4)],
    "Q4_1": [(4, 2), (16, 4)],
    "Q5_0": [(2, 2), (20, 4)],
    "Q5_1": [(4, 2), (20, 4)],
    "IQ4_NL": [(2, 2), (16, 4)],
    "IQ4_XS": [(4, 2), (132, 4)],
    "Q4_K": [(4, 2), (140, 4)],
    "Q5_K": [(4, 2), (172, 4)],
    "Q6_K": [(192, 4), (16, 1), (2, 2)],
    "MXFP4": [(1, 1), (16, 4)],
    "Q2_K": [(80, 4), (4, 2)],
    "Q3_K": [(108, 4), (2, 2)],
    "IQ3_S": [(2, 2), (64, 4), (8, 1), (36, 4)],
    "IQ3_XXS": [(2, 2), (96, 4)],
    "IQ2_S": [(2, 2), (32, 4), (16, 2), (32, 4)],
    "IQ2_XS": [(2, 2), (64, 4), (8, 1)],
    "IQ2_XXS": [(2, 2), (64, 4)],
    "IQ1_M": [(4, 2), (36, 4), (16, 2)],
    "IQ1_S": [(2, 2), (32, 4), (16, 2)],
}


def interleave(rows: NDArray[np.uint8], format: str) -> NDArray[np.uint8]:
    """Losslessly rearranges rows of GGUF blocks into strips of the same size."""
    size = QUANT_BLOCKS[format].size
    blocks = _recode(rows.reshape(-1, size), format).reshape(len(rows) // STRIP_ROWS, STRIP_ROWS, -1, size)
    strips, _, count, _ = blocks.shape
    packed = np.empty((strips, count, size * STRIP_ROWS), np.uint8)
    start = 0
    for length, unit in _FIELDS[format]:
        target = packed[:, :, start * STRIP_ROWS : (start + length) * STRIP_ROWS].view(f"u{unit}")
        source = blocks[..., start : start + length].view(f"u{unit}")
        target.reshape(strips, count, -1, STRIP_ROWS)[:] = source.transpose(0, 2, 3, 1)
        start += length
    return packed.reshape(-1)


def _recode(blocks: NDArray[np.uint8], format: str) -> NDArray[np.uint8]:
    """Makes the changes that the readers in `csrc/common/` expect within a block."""
    if format in GRID_RECODERS:
        return GRID_RECODERS[format](blocks)
    if format == "Q8_0":
        blocks = blocks.copy()
        blocks[:, 2:] ^= 0x80
    elif format in ("Q5_0", "Q5_1"):
        blocks = blocks.copy()
        fifth_bits = blocks[:, -20:-16]
        by_value = np.unpackbits(fifth_bits, axis=1, bitorder="little").reshape(-1, 8, 4)
        fifth_bits[:] = np.packbits(by_value.swapaxes(1, 2).reshape(-1, 32), axis=1, bitorder="little")
    return blocks
