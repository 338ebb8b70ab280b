"""A matrix that is stored as codes and scales. It is read as floats, or as GGUF blocks of the same values."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.models.formats.quantized.fields import Bands, Field, read_elements
from stoker.models.tensors import TensorInfo

_BLOCK_VALUES = 32
_OFFSETS = {"Q4_0": 8, "Q5_0": 16, "Q8_0": 0}  # the code of zero


@dataclass(frozen=True)
class QuantizedTensor(TensorInfo):
    """A weight is (code - zero point) * scale + minimum. `shape` counts weights, and `type` only names the codes."""

    codes: Field
    scales: Field
    block: tuple[int, int]  # the rows and columns that share a scale
    zeros: Field | None = None
    middle: int = 0  # If set, this is every zero point, whether or not they are stored.
    minimums: Field | None = None
    groups: TensorInfo | None = None  # for each column, the index of its scale
    act_order: bool = False  # whether `groups` may differ from what `block` implies
    divisor: TensorInfo | None = None  # of all scales

    @property
    def layout(self) -> str:
        """The smallest GGUF type that holds the same codes and scales, or "" if there is none."""
        if self.shape[-1] % _BLOCK_VALUES or self.block[1] % _BLOCK_VALUES or self.act_order or self.divisor:
            return ""
        if self.codes.number != "int":
            is_mxfp4 = (self.codes.number, self.scales.number) == ("F4_E2M1", "F8_E8M0") and not self.zeros
            return "MXFP4" if is_mxfp4 else ""
        bits = self.codes.bits
        if self.minimums:
            return "Q4_1" if bits <= 4 else "Q5_1" if bits == 5 else ""
        # A minimum of zero point * scale would be rounded to fp16. With one more bit, code - zero point is exact.
        bits += not self.middle
        return "Q4_0" if bits <= 4 else "Q5_0" if bits == 5 else "Q8_0" if bits <= 8 else ""

    def kept_layout(self, weights: str) -> str:
        """Returns `layout`, or "" if the weights option asks for floats or for far fewer bits."""
        return "" if weights == "bf16" or (weights, self.layout) == ("q4", "Q8_0") else self.layout

    @property
    def key(self) -> tuple[object, ...]:
        """Everything beside the files' bytes that decides the values."""
        fields = [field and field.key for field in (self.codes, self.scales, self.zeros, self.minimums)]
        others = [tensor and tensor.name for tensor in (self.groups, self.divisor)]
        return fields, others, self.block, self.middle, self.act_order

    def read_as(self, type: str) -> "QuantizedTensor":
        """Chooses what `rows` returns: F32, or `layout`."""
        return replace(self, type=type)

    def check_readable(self) -> None:
        pass

    def floats(self) -> NDArray[np.float32]:
        return self.read_as("F32").rows().view(np.float32).reshape(self.shape)

    def rows(self, start: int = 0, stop: int | None = None, bands: Bands | None = None) -> NDArray[np.uint8]:
        """A caller that reads many pieces passes the same `bands` each time."""
        stop = math.prod(self.shape[:-1]) if stop is None else stop
        read = self._floats if self.type == "F32" else self._blocks
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            return read(start, stop, {} if bands is None else bands).reshape(stop - start, -1).view(np.uint8)

    def _floats(self, start: int, stop: int, bands: Bands) -> NDArray[np.float32]:
        groups = self._groups()

        def spread(values: NDArray[np.float32]) -> NDArray[np.float32]:
            return values if values.shape[1] == 1 else values.take(groups, axis=1)

        values = np.ascontiguousarray(self.codes.values(start, stop, bands)[:, : self.shape[-1]])
        if self.zeros:
            values -= spread(self._zeros(self.zeros, start, stop, bands))
        elif self.middle:
            values -= self.middle
        scales = self._by_row(self.scales, start, stop, bands)
        values *= spread(scales / self.divisor.floats().item() if self.divisor else scales)
        if self.minimums:
            values += spread(self._by_row(self.minimums, start, stop, bands))
        if not np.isfinite(values).all():
            raise ModelError(f"{self.file}: tensor {self.name} has a weight that is not a finite number")
        return values

    def _blocks(self, start: int, stop: int, bands: Bands) -> NDArray[np.uint8]:
        groups = self._groups()[::_BLOCK_VALUES]
        codes = self.codes.codes(start, stop, bands)[:, : self.shape[-1]].reshape(stop - start, -1, _BLOCK_VALUES)
        if self.type == "MXFP4":
            fields = [self._by_row(self.scales, start, stop, bands, raw=True)[:, groups, None]]
        else:
            factors = [self._by_row(one, start, stop, bands) for one in (self.scales, self.minimums) if one]
            halves = np.stack(factors, axis=-1).astype("<f2")
            if not np.isfinite(halves).all():
                raise ModelError(f"{self.file}: tensor {self.name} has a scale that is not a finite fp16 number")
            fields = [halves.take(groups, axis=1).view(np.uint8)]
        if self.type in _OFFSETS:
            zeros = self._zeros(self.zeros, start, stop, bands)[:, groups, None] if self.zeros else self.middle
            codes = codes - np.asarray(zeros, np.uint8) + np.uint8(_OFFSETS[self.type])  # a Q8_0 code wraps to int8
        if self.type == "Q8_0":
            return np.concatenate([*fields, codes], axis=-1)
        if self.type in ("Q5_0", "Q5_1"):
            fields.append(np.packbits(codes & 16, bitorder="little").reshape(*codes.shape[:2], 4))
        words = np.ascontiguousarray(codes).view(np.uint64) & np.uint64(0x0F0F0F0F0F0F0F0F)
        nibbles = np.stack([words[..., half] | words[..., half + 2] << np.uint64(4) for half in (0, 1)], axis=-1)
        return np.concatenate([*fields, nibbles.view(np.uint8)], axis=-1)

    def _by_row(self, field: Field, start: int, stop: int, bands: Bands, *, raw: bool = False) -> NDArray[Any]:
        """Returns one row of scales or zero points for each row. In a stack, each matrix begins a new block."""
        height = self.shape[-2]
        matrices, rows = np.divmod(np.arange(start, stop), height)
        indexes = matrices * -(-height // self.block[0]) + rows // self.block[0]
        first, last = int(indexes[0]), int(indexes[-1])
        return np.asarray((field.codes if raw else field.values)(first, last + 1, bands)[indexes - first])

    def _zeros(self, field: Field, start: int, stop: int, bands: Bands) -> NDArray[np.float32]:
        zeros = self._by_row(field, start, stop, bands)
        if self.middle and (zeros != self.middle).any():
            problem = "has uneven zero points, but config.json calls the quantization symmetric"
            raise ModelError(f"{self.file}: tensor {self.name} {problem}")
        return zeros

    def _groups(self) -> NDArray[np.intp]:
        in_order = np.arange(self.shape[-1]) // self.block[1]
        if self.groups is None:
            return in_order
        groups: NDArray[np.intp] = read_elements(self.groups)[0].view("<i4").astype(np.intp)
        if (groups == -1).all():  # compressed-tensors' mark for no order
            return in_order
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise ModelError(f"{self.groups.file}: tensor {self.groups.name} names a group that has no scale")
        if not self.act_order and (groups != in_order).any():
            problem = "reorders the columns, but config.json does not set desc_act or actorder"
            raise ModelError(f"{self.groups.file}: tensor {self.groups.name} {problem}")
        return groups
