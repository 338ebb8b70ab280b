"""Reads the codes, scales or zero points of some rows of a quantized matrix, however they are packed."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.models.tensors import FLOAT_TYPES, TensorInfo, to_floats

ELEMENT_BYTES = {
    "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "I32": 4, "U32": 4,
    "I64": 8,
}  # fmt: skip
_BAND_BYTES = 32 << 20
_READ_BYTES = 4 << 20
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight codes lies

Number = Literal["int", "F4_E2M1", "F8_E4M3", "F8_E5M2", "F8_E8M0"]
# For each transposed tensor, the first column of the band that was last read, and the band.
Bands = dict[TensorInfo, tuple[int, NDArray[Any]]]


@dataclass(frozen=True)
class Field:
    """An array with one row for each row of the matrix, or for each block of rows."""

    tensor: TensorInfo  # with two dimensions
    bits: int = 8  # of each code, unless the tensor holds floats
    number: Number = "int"
    transposed: bool = False
    packs_rows: bool = False  # whether a word holds codes of consecutive rows, instead of consecutive columns
    awq_order: bool = False
    less_one: bool = False  # GPTQ's first format stores each zero point less one

    @property
    def key(self) -> tuple[object, ...]:
        tensor = self.tensor
        packing = self.bits, self.number, self.transposed, self.packs_rows, self.awq_order, self.less_one
        return tensor.name, tensor.type, tensor.shape, tensor.offset, packing

    def values(self, start: int, stop: int, bands: Bands) -> NDArray[np.float32]:
        if self.tensor.type in FLOAT_TYPES:
            return to_floats(np.ascontiguousarray(self._stored(start, stop, bands)).view(np.uint8), self.tensor.type)
        codes = self.codes(start, stop, bands)
        return codes.astype(np.float32) if self.number == "int" else _float_table(self.number).take(codes)

    def codes(self, start: int, stop: int, bands: Bands) -> NDArray[np.uint8]:
        """Codes are unsigned, so half of their range is added to those of an I8 tensor."""
        if not self.packs_rows:
            stored = self._stored(start, stop, bands)
            if self.tensor.type == "I8":
                return np.asarray((stored + np.uint8(1 << (self.bits - 1))) & ((1 << self.bits) - 1), np.uint8)
            return _unpack(stored, self.bits)
        first = start - start % 32  # 32 codes always fill whole words
        words = self._stored(first * self.bits // 32, -(-stop * self.bits // 32), bands).T
        if self.less_one:  # The writer subtracts from whole words, so a zero point of 0 borrows from the next.
            words = words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        codes = _unpack(words, self.bits)
        rows = np.arange(start - first, stop - first)
        return np.asarray(codes.T[rows // 8 * 8 + np.take(_AWQ_ORDER, rows % 8) if self.awq_order else rows])

    def _stored(self, start: int, stop: int, bands: Bands) -> NDArray[Any]:
        tensor = self.tensor
        if not self.transposed:
            return read_elements(tensor, start, stop)
        # Reading any columns takes a pass over the tensor, so each pass keeps more of them than were asked for.
        first, band = bands.pop(tensor, (0, None))
        if band is None or not first <= start < stop <= first + band.shape[1]:
            height, width = tensor.shape
            size = ELEMENT_BYTES[tensor.type]
            first, last = start, min(width, max(stop, start + _BAND_BYTES // (height * size)))
            band = np.empty((height, last - first), f"<u{size}")
            step = max(1, _READ_BYTES // (width * size))
            for row in range(0, height, step):
                band[row : row + step] = read_elements(tensor, row, min(row + step, height))[:, first:last]
        bands[tensor] = first, band
        return band[:, start - first : stop - first].T


def read_elements(tensor: TensorInfo, start: int = 0, stop: int = 1) -> NDArray[Any]:
    """Returns rows of a tensor as unsigned integers of its elements' size."""
    width, size = tensor.shape[-1], ELEMENT_BYTES[tensor.type]
    count = (stop - start) * width
    data = np.fromfile(tensor.file, f"<u{size}", count, offset=tensor.offset + start * width * size)
    if data.size != count:
        raise ModelError(f"{tensor.file} is truncated inside tensor {tensor.name}")
    return data.reshape(-1, width)


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Each row is one stream of codes, lowest bit first. Codes of the padding are included."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.astype("<u2")
        return np.asarray((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    if padding := -data.shape[1] % bits:
        data = np.pad(data, [(0, 0), (0, padding)])
    data = data.reshape(len(data), -1, bits)  # eight codes fill `bits` bytes
    codes = np.empty((*data.shape[:2], 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        codes[..., index] = data[..., byte] >> shift
        if shift + bits > 8:
            codes[..., index] |= data[..., byte + 1] << 8 - shift
    codes &= (1 << bits) - 1
    return codes.reshape(len(codes), -1)


@cache
def _float_table(number: Number) -> NDArray[np.float32]:
    """Returns the value of each code of a small float type."""
    codes = np.arange(16 if number == "F4_E2M1" else 256)
    if number == "F8_E8M0":
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes - 127)).astype(np.float32)
    if number == "F8_E5M2":  # the high byte of an fp16
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    exponent_bits, mantissa_bits = (2, 1) if number == "F4_E2M1" else (4, 3)
    magnitudes = codes % (len(codes) // 2)
    exponents, mantissas = np.divmod(magnitudes, 1 << mantissa_bits)
    shifts = np.maximum(exponents, 1) - ((1 << (exponent_bits - 1)) - 1) - mantissa_bits
    values = np.where(
        magnitudes == 127, np.nan, np.ldexp(mantissas + (exponents > 0) * float(1 << mantissa_bits), shifts)
    )
    return np.where(codes == magnitudes, values, -values).astype(np.float32)
