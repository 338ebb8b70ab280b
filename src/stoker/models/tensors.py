"""Where a tensor is stored in a checkpoint's files, and how to read it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError


class QuantBlock(NamedTuple):
    values: int
    size: int  # in bytes


MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
_MAX_DIMENSIONS = 32
FLOAT_TYPES = ("F32", "F16", "BF16")
# The element types that can be read, by their GGUF names.
QUANT_BLOCKS = {
    "F32": QuantBlock(1, 4),
    "F16": QuantBlock(1, 2),
    "BF16": QuantBlock(1, 2),
    "Q8_0": QuantBlock(32, 34),
    "Q4_0": QuantBlock(32, 18),
    "Q4_1": QuantBlock(32, 20),
    "Q5_0": QuantBlock(32, 22),
    "Q5_1": QuantBlock(32, 24),
    "IQ4_NL": QuantBlock(32, 18),
    "IQ4_XS": QuantBlock(256, 136),
    "Q4_K": QuantBlock(256, 144),
    "Q5_K": QuantBlock(256, 176),
    "Q6_K": QuantBlock(256, 210),
    "MXFP4": QuantBlock(32, 17),
    "Q2_K": QuantBlock(256, 84),
    "Q3_K": QuantBlock(256, 110),
    "IQ3_S": QuantBlock(256, 110),
    "IQ3_XXS": QuantBlock(256, 98),
    "IQ2_S": QuantBlock(256, 82),
    "IQ2_XS": QuantBlock(256, 74),
    "IQ2_XXS": QuantBlock(256, 66),
    "IQ1_M": QuantBlock(256, 56),
    "IQ1_S": QuantBlock(256, 50),
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]  # outermost first
    file: Path
    offset: int

    def check_readable(self) -> None:
        if self.type not in QUANT_BLOCKS:
            problem = f"has the unsupported type {self.type}; supported: {', '.join(QUANT_BLOCKS)}"
            raise ModelError(f"{self.file}: tensor {self.name} {problem}")

    @property
    def row_size(self) -> int:
        self.check_readable()
        block = QUANT_BLOCKS[self.type]
        blocks, rest = divmod(self.shape[-1] if self.shape else 1, block.values)
        if rest:
            raise ModelError(f"{self.file}: tensor {self.name} does not fill whole {self.type} blocks")
        return blocks * block.size

    @property
    def size(self) -> int:
        return self.row_size * math.prod(self.shape[:-1])

    def check_within(self, file_size: int) -> None:
        """Raises if the file is too short. An unsupported type is reported only when the tensor is used."""
        if len(self.shape) > _MAX_DIMENSIONS or math.prod(filter(None, self.shape)) >= 2**63:
            raise ModelError(f"{self.file} has a damaged header: tensor {self.name} has an impossible shape")
        end = self.offset + (self.size if self.type in QUANT_BLOCKS else 0)
        if end > file_size:
            raise ModelError(f"{self.file} is truncated: it has {file_size:,} bytes, but {self.name} ends at {end:,}")

    def rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Returns the stored bytes, as [rows, bytes]."""
        count = (math.prod(self.shape[:-1]) if stop is None else stop) - start
        data = np.fromfile(self.file, np.uint8, count * self.row_size, offset=self.offset + start * self.row_size)
        if data.size != count * self.row_size:
            raise ModelError(f"{self.file} is truncated inside tensor {self.name}")
        return data.reshape(count, self.row_size)

    def part(self, start: int, count: int) -> "TensorInfo":
        name = f"{self.name}[{start}:{start + count}]"
        return replace(self, name=name, shape=(count, self.shape[-1]), offset=self.offset + start * self.row_size)

    def floats(self) -> NDArray[np.float32]:
        if self.type not in FLOAT_TYPES:
            raise ModelError(f"{self.file}: tensor {self.name} must hold floats, not {self.type}")
        return to_floats(self.rows(), self.type).reshape(self.shape)


def to_floats(rows: NDArray[np.uint8], element_type: str) -> NDArray[np.float32]:
    if element_type == "BF16":
        widened = rows.view("<u2").astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    return rows.view({"F32": "<f4", "F16": "<f2"}[element_type]).astype(np.float32)
