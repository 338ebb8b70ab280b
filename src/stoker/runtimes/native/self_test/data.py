"""Random inputs that are equal on every machine and with every version of numpy, and the hash of outputs.

Each input is seeded by its name.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS

# The byte offsets of the fp16 scales in a quantization block. The other formats have one, at offset 0.
SCALE_OFFSETS = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "MXFP4": [],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "IQ1_M": [],
}


def random_bytes(name: str, *shape: int) -> NDArray[np.uint8]:
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.uint8).reshape(shape).copy()


def random_floats(name: str, *shape: int) -> NDArray[np.float32]:
    """The values are uniform between -1 and 1."""
    return random_bytes(name, *shape, 4).view("<i4").reshape(shape).astype(np.float32) / np.float32(2**31)


def random_matrix(name: str, format: str, rows: int, columns: int) -> NDArray[np.uint8]:
    """Returns [rows, bytes] as GGUF stores them. A quantization block has random bits and small scales."""
    if format in FLOAT_TYPES:
        values = random_floats(name, rows, columns) / np.float32(8)
        if format == "BF16":
            return (values.view(np.uint32) >> 16).astype("<u2").view(np.uint8)
        return values.astype(f"<f{QUANT_BLOCKS[format].size}").view(np.uint8)
    block = QUANT_BLOCKS[format]
    blocks = random_bytes(name, rows * columns // block.values, block.size)
    for offset in SCALE_OFFSETS.get(format, [0]):
        scales = random_floats(f"{name} {offset}", len(blocks), 1) / np.float32(16 * block.values)
        blocks[:, offset : offset + 2] = scales.astype("<f2").view(np.uint8)
    if format == "MXFP4":  # Its scale is a power of two, here from 2^-12 to 2^-5.
        blocks[:, 0] = 116 + blocks[:, 0] % 8
    if format == "IQ1_M":  # The last byte has the top nibble of its scale, here below 2^-7.
        blocks[:, -1] &= 0x9F
    return blocks.reshape(rows, -1)


def hash_arrays(arrays: Iterable[NDArray[Any]]) -> str:
    """Refuses NaN, whose bits differ between processors, and which would hide every other difference."""
    digest = hashlib.blake2b(digest_size=8)
    for array in map(np.asarray, arrays):
        if np.isnan(array).any():
            raise ValueError("a result is not a number")
        digest.update(array.tobytes())
    return digest.hexdigest()
