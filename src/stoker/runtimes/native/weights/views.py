"""Describes a matrix as a selection of a stored tensor, and reads it in pieces."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stoker.models.formats.quantized.tensor import QuantizedTensor
from stoker.models.tensors import TensorInfo

_MAX_STEP = 2  # A run is read whole, with the rows that it skips.


@dataclass(frozen=True)
class View:
    tensor: TensorInfo
    runs: tuple[range, ...]  # the stored rows, which are counted through all dimensions but the last
    transposed: range | None = None  # if set, these columns of those rows are the matrix's rows

    @classmethod
    def of(cls, tensor: TensorInfo, rows: Iterable[int] | None = None, transposed: range | None = None) -> "View":
        return cls(tensor, _runs(range(math.prod(tensor.shape[:-1])) if rows is None else rows), transposed)

    @property
    def shape(self) -> tuple[int, int]:
        count = sum(map(len, self.runs))
        return (count, self.tensor.shape[-1]) if self.transposed is None else (len(self.transposed), count)

    def read_as(self, format: str) -> "View":
        """Makes a quantized safetensors matrix give blocks of `format` if they can hold it exactly, or else floats."""
        if not isinstance(tensor := self.tensor, QuantizedTensor):
            return self
        fits = format == tensor.layout and self.transposed is None
        return replace(self, tensor=tensor.read_as(format if fits else "F32"))

    def select(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Given one value for each stored row, returns those of the selected rows."""
        return np.concatenate([values.reshape(-1)[run.start : run.stop : run.step] for run in self.runs])

    def batches(self, size: int) -> Iterator[NDArray[np.uint8]]:
        """Yields `size` rows at a time, as bytes of the tensor's type. Only floats can be transposed."""
        read = partial(self.tensor.rows, bands={}) if isinstance(self.tensor, QuantizedTensor) else self.tensor.rows
        if (columns := self.transposed) is None:
            for start in range(0, self.shape[0], size):
                yield self._read(read, start, start + size)
            return
        stored = self._read(read, 0, self.shape[1])
        elements = stored.view(f"u{stored.shape[1] // self.tensor.shape[-1]}")
        matrix = elements[:, columns.start : columns.stop : columns.step].T
        for start in range(0, len(matrix), size):
            yield np.ascontiguousarray(matrix[start : start + size]).view(np.uint8)

    def _read(self, read: Callable[[int, int], NDArray[np.uint8]], start: int, stop: int) -> NDArray[np.uint8]:
        pieces = []
        for run in self.runs:
            if wanted := run[max(start, 0) : max(stop, 0)]:
                pieces.append(read(wanted[0], wanted[-1] + 1)[:: wanted.step])
            start, stop = start - len(run), stop - len(run)
        return np.concatenate(pieces) if len(pieces) > 1 else np.ascontiguousarray(pieces[0])


def _runs(rows: Iterable[int]) -> tuple[range, ...]:
    if isinstance(rows, range) and 0 < rows.step <= _MAX_STEP:
        return (rows,)
    runs: list[range] = []
    for row in map(int, rows):
        step = row - runs[-1][-1] if runs else 0
        if 0 < step <= _MAX_STEP and (len(runs[-1]) == 1 or step == runs[-1].step):
            runs[-1] = range(runs[-1].start, row + 1, step)
        else:
            runs.append(range(row, row + 1))
    return tuple(runs)
