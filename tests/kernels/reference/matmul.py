"""The matmul of docs/numerics.md. The `gguf` package decodes the weights."""

from functools import cache
from typing import NamedTuple

import gguf
import numpy as np

from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS
from stoker.runtimes.native.weights.grid_layouts import GRID_RECODERS
from stoker.runtimes.native.weights.layouts import _FIELDS
from tests.kernels.reference.arithmetic import F, chain, fma, quantize


class Layout(NamedTuple):
    codes: slice  # the bytes of a GGUF block that hold them
    full_level: int  # the level of a code whose bits are all set
    has_minimum: bool = False
    sub_block: int = 32
    factors_at: int = 0  # With minimums, the fp16 factors of the scales and of the minimums are the four bytes here.


class GridLayout(NamedTuple):
    scale_bits: str  # a hexadecimal mask of a GGUF block
    first_level: int  # every level of a block whose other bits are clear
    sub_block: int = 32
    has_minimum: bool = False


_LAYOUTS = {
    "Q8_0": Layout(slice(2, None), -1),
    "Q4_0": Layout(slice(2, None), 7),
    "Q4_1": Layout(slice(4, None), 15, has_minimum=True),
    "Q5_0": Layout(slice(2, None), 15),
    "Q5_1": Layout(slice(4, None), 31, has_minimum=True),
    "IQ4_NL": Layout(slice(2, None), 113),
    "IQ4_XS": Layout(slice(8, None), 113),
    "Q4_K": Layout(slice(16, None), 15, has_minimum=True),
    "Q5_K": Layout(slice(16, None), 31, has_minimum=True),
    "Q6_K": Layout(slice(192), 31, sub_block=16),
    "MXFP4": Layout(slice(1, None), -12),
    "Q2_K": Layout(slice(16, 80), 3, has_minimum=True, sub_block=16, factors_at=80),
    "Q3_K": Layout(slice(96), 3, sub_block=16),
    "IQ3_S": GridLayout("ffff" + "00" * 104 + "ff" * 4, 1),
    "IQ3_XXS": GridLayout("ffff" + "00" * 64 + "000000f0" * 8, 2),
    "IQ2_S": GridLayout("ffff" + "00" * 72 + "ff" * 8, 8, sub_block=16),
    "IQ2_XS": GridLayout("ffff" + "00" * 64 + "ff" * 8, 8, sub_block=16),
    "IQ2_XXS": GridLayout("ffff" + "00000000000000f0" * 8, 8),
    "IQ1_M": GridLayout("00" * 48 + "ff" * 8, -7, sub_block=16),
    "IQ1_S": GridLayout("ffff" + "00" * 32 + "0070" * 8, -7),
}


@cache
def _inverse_recoding(format):
    """Returns the block that recodes to each single bit. Recoding only moves and XORs bits, so it is linear modulo 2.

    This is Gauss-Jordan elimination on packed bits, because LAPACK's floats are slow on an emulated processor.
    """
    size = QUANT_BLOCKS[format].size
    single_bits = np.packbits(np.eye(8 * size, dtype=np.uint8), axis=1)
    rows = np.hstack([GRID_RECODERS[format](single_bits), single_bits])
    for bit in range(8 * size):
        having = np.flatnonzero(rows[:, bit // 8] & 0x80 >> bit % 8)
        pivot = having[having >= bit][0]
        rows[having[having != pivot]] ^= rows[pivot]
        rows[[bit, pivot]] = rows[[pivot, bit]]
    return rows[:, size:]


def _gguf_blocks(matrix, weights):
    """Undoes the packing, and returns [row][block][byte]."""
    values, size = QUANT_BLOCKS[matrix.format]
    shape = (-(-matrix.rows // 32), matrix.columns // values, 32 * size)
    packed = weights[matrix.offset :][: np.prod(shape)].reshape(shape)
    fields, start = [], 0
    for length, unit in _FIELDS[matrix.format]:
        field = packed[..., 32 * start : 32 * (start + length)].reshape(*shape[:2], -1, 32, unit)
        fields.append(field.transpose(0, 3, 1, 2, 4).reshape(-1, shape[1], length))
        start += length
    blocks = np.concatenate(fields, axis=-1)[: matrix.rows]
    if matrix.format == "Q8_0":
        blocks[..., 2:] ^= 0x80
    elif matrix.format in ("Q5_0", "Q5_1"):
        bits = np.unpackbits(blocks[..., -20:-16], bitorder="little").reshape(-1, 4, 8).swapaxes(1, 2)
        blocks[..., -20:-16] = np.packbits(bits, bitorder="little").reshape(*blocks.shape[:2], 4)
    elif matrix.format in GRID_RECODERS:
        inverse, bits = _inverse_recoding(matrix.format), np.unpackbits(blocks).reshape(-1, 8 * size).view(bool)
        blocks = np.reshape([np.bitwise_xor.reduce(inverse[block]) for block in bits], blocks.shape)
    return blocks


def _decode(blocks, format):
    return gguf.dequantize(blocks.reshape(len(blocks), -1), gguf.GGMLQuantizationType[format])


def _sub_blocks(matrix, weights):
    """Returns the integer levels as [row][sub-block][value], and each sub-block's scale and minimum."""
    layout = _LAYOUTS[matrix.format]
    blocks = _gguf_blocks(matrix, weights)

    def decode_with(*edits):
        edited = blocks.copy()
        for where, byte in edits:
            edited[..., where] = byte
        return _decode(edited, matrix.format).reshape(matrix.rows, -1, layout.sub_block)

    no_minimum, minimums = [], None
    if layout.has_minimum:
        no_minimum = [(slice(layout.factors_at + 2, layout.factors_at + 4), 0)]
        minimums = decode_with((slice(layout.factors_at, layout.factors_at + 2), 0))[..., 0]
    if isinstance(layout, GridLayout):
        only_scales = blocks & np.frombuffer(bytes.fromhex(layout.scale_bits), np.uint8)
        scales = decode_with((slice(None), only_scales))[..., :1] / F(layout.first_level)
    else:
        scales = decode_with(*no_minimum, (layout.codes, 0xFF))[..., :1] / F(layout.full_level)
    levels = np.rint(decode_with(*no_minimum) / np.where(scales, scales, 1))
    return levels, scales[..., 0], minimums


def dequantize(matrix, weights):
    decoded = _decode(_gguf_blocks(matrix, weights), matrix.format)
    if matrix.format in FLOAT_TYPES or _LAYOUTS[matrix.format].has_minimum:
        return decoded
    return decoded + F(0)  # Adding the minimum of zero turns -0 into 0.


def _add_low_rank(total, x, term, quantized):
    rank, word = len(term.scales), 4 if quantized else 1
    a, b = (factor.astype(F) - 128 if quantized else factor.view("<f2").astype(F) for factor in (term.a, term.b))
    a = a.reshape(rank // 16, -1, 16, word).transpose(1, 3, 0, 2).reshape(-1, rank)
    b = b.reshape(-1, rank // word, 32, word).transpose(1, 3, 0, 2).reshape(rank, -1)[:, : total.shape[1]]

    def add_product(total, inputs, levels, group):
        if not quantized:
            for column, row in zip(inputs.T, levels, strict=True):
                total = fma(row, column[:, None], total)
            return total
        codes, scales = quantize(inputs.reshape(len(inputs), -1, group), 1e-20)
        for index, rows in enumerate(levels.reshape(-1, group, levels.shape[1])):
            total = fma(codes[:, index] @ rows, scales[:, index], total)
        return total

    return add_product(total, add_product(F(0), x, a, 32) * term.scales, b, 16)


def multiply(x, matrix, weights, terms=None):
    """`terms` are an adapter's, by target."""
    if matrix.format in FLOAT_TYPES:
        total = chain(x.T[:, :, None], dequantize(matrix, weights).T)
    else:
        levels, scales, minimums = _sub_blocks(matrix, weights)
        codes, x_scales = quantize(x.reshape(len(x), matrix.columns // 32, 32), 1e-20)
        codes = codes.reshape(len(x), *levels.shape[1:])
        total = F(0)
        for sub in range(levels.shape[1]):
            x_scale = x_scales[:, sub * levels.shape[2] // 32]
            # These sums of integers are exact, in any order.
            total = fma(codes[:, sub] @ levels[:, sub].T * scales[:, sub], x_scale, total)
            if minimums is not None:
                total = fma(minimums[:, sub], x_scale * codes[:, sub].sum(-1, keepdims=True), total)
    if terms and matrix.target in terms:
        total = _add_low_rank(total, x, terms[matrix.target], matrix.format not in FLOAT_TYPES)
    return total if matrix.bias is None else total + matrix.bias
