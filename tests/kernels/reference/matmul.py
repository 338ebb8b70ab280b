"""The matmul of docs/numerics.md. The `gguf` package decodes the weights."""

from typing import NamedTuple

import gguf
import numpy as np

from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS
from stoker.runtimes.native.weights.layouts import _FIELDS
from tests.kernels.reference.arithmetic import F, chain, fma, quantize


class Layout(NamedTuple):
    codes: slice  # the bytes of a GGUF block that hold them
    full_level: int  # the level of a code whose bits are all set
    has_minimum: bool = False  # If so, the fp16 factors of the scales and of the minimums are the first four bytes.
    sub_block: int = 32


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
}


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

    no_minimum = [(slice(2, 4), 0)] if layout.has_minimum else []
    scales = decode_with(*no_minimum, (layout.codes, 0xFF))[..., :1] / F(layout.full_level)
    levels = np.rint(decode_with(*no_minimum) / np.where(scales, scales, 1))
    return levels, scales[..., 0], decode_with((slice(2), 0))[..., 0] if layout.has_minimum else None


def dequantize(matrix, weights):
    decoded = _decode(_gguf_blocks(matrix, weights), matrix.format)
    if matrix.format in FLOAT_TYPES or _LAYOUTS[matrix.format].has_minimum:
        return decoded
    return decoded + F(0)  # Adding the minimum of zero turns -0 into 0.


def multiply(x, matrix, weights):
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
    return total if matrix.bias is None else total + matrix.bias
