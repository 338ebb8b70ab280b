"""Gives a graph the checkpoint's tensors by Hugging Face name, and checks their shapes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.graph.operations import Expert, Matrix
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS
from stoker.models.formats.gguf.translation import named_tensors
from stoker.models.tensors import TensorInfo
from stoker.runtimes.native.weights.packing import PackSpec, Role, choose_format, split_rotary_pairs

Bias = NDArray[np.float32] | None


class Parameters:
    def __init__(self, checkpoint: Checkpoint, weights: str, norm_offset: float) -> None:
        self.tensors = named_tensors(checkpoint)
        self.offsets: dict[PackSpec, int] = {}  # The matrices are packed in order of first use.
        self.packed_bytes = 0
        self.is_gguf = checkpoint.format == "gguf"
        gguf = DECODERS[checkpoint.model_type].gguf if self.is_gguf else None
        self.interleaved_rope = gguf is not None and gguf.interleaved_rope
        self._norm_offset = norm_offset
        self._weights = weights
        self._path = checkpoint.path
        self._unused = set(self.tensors)

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._tensor(name, *shape).floats()

    def norm_weight(self, module: str, size: int) -> NDArray[np.float32]:
        weight, offset = self.array(f"{module}.weight", size), np.float32(self._norm_offset)
        return (weight - offset if self.is_gguf else weight) + offset  # GGUF files include the offset

    def linear(
        self, module: str, rows: int, columns: int, *, role: Role = "other", norm: str = "", paired_head_size: int = 0
    ) -> Matrix:
        """`norm` names the module that produces its input."""
        tensor = self._tensor(f"{module}.weight", rows, columns)
        bias = self.array(f"{module}.bias", rows) if f"{module}.bias" in self.tensors else None
        if bias is not None and paired_head_size:
            bias = split_rotary_pairs(bias, paired_head_size)
        return self._matrix(tensor, role, norm, paired_head_size, bias)

    def convolution(self, module: str, rows: int, kernel: tuple[int, ...]) -> Matrix:
        """Returns a patch embedding's convolution, as a matrix over a flattened patch."""
        tensor = replace(self._tensor(f"{module}.weight", rows, *kernel), shape=(rows, math.prod(kernel)))
        return self._matrix(tensor, "unquantized", bias=self.array(f"{module}.bias", rows))

    def transposed(self, name: str, rows: int, columns: int) -> Matrix:
        tensor = self._tensor(name, columns, rows)
        return self._load(PackSpec(tensor, tensor.type, transposed=True))

    def fused(self, module: str, parts: Sequence[tuple[int, Role]], columns: int, *, norm: str = "") -> list[Matrix]:
        """Splits a fused module into its matrices, each given as (rows, role)."""
        *starts, total = itertools.accumulate((rows for rows, _ in parts), initial=0)
        tensor = self._tensor(f"{module}.weight", total, columns)
        bias = self.array(f"{module}.bias", total) if f"{module}.bias" in self.tensors else None
        return [
            self._matrix(tensor.part(start, rows), role, norm, 0, None if bias is None else bias[start : start + rows])
            for start, (rows, role) in zip(starts, parts, strict=True)
        ]

    def experts(self, module: str, count: int, hidden: int, inner: int, *, norm: str = "") -> list[Expert]:
        """Returns each expert's gate, up and down matrices, whether they are stored apart or stacked."""

        def stack(name: str, rows: int, columns: int, each: int = 1) -> list[TensorInfo]:
            if f"{module}.{name}" not in self.tensors:
                return [self._tensor(f"{module}.{index}.{name}.weight", rows, columns) for index in range(count)]
            tensor = self._tensor(f"{module}.{name}", count, each * rows, columns)
            return [tensor.part(index * rows, rows) for index in range(each * count)]

        if f"{module}.gate_up_proj" in self.tensors:
            both = stack("gate_up_proj", inner, hidden, each=2)
            gates, ups = both[::2], both[1::2]
        else:
            gates, ups = stack("gate_proj", inner, hidden), stack("up_proj", inner, hidden)
        return [
            Expert(self._matrix(gate, "other", norm), self._matrix(up, "other", norm), self._matrix(down, "down"))
            for gate, up, down in zip(gates, ups, stack("down_proj", hidden, inner), strict=True)
        ]

    def ignore(self, suffix: str) -> None:
        self._unused = {name for name in self._unused if not name.endswith(suffix)}

    def ignore_module(self, module: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(f"{module}.")}

    def check_all_used(self) -> None:
        """Raises if a tensor was never read, because it belongs to a feature that is not implemented."""
        if self._unused:
            tensor = self.tensors[min(self._unused)]
            raise ModelError(f"{tensor.file}: tensor {tensor.name} is not part of a supported architecture")

    def _matrix(
        self, tensor: TensorInfo, role: Role, norm: str = "", paired_head_size: int = 0, bias: Bias = None
    ) -> Matrix:
        if self.is_gguf:
            spec = PackSpec(tensor, tensor.type, paired_head_size)
        else:
            input_norm = self._tensor(f"{norm}.weight", tensor.shape[1]) if norm else None
            format = choose_format(self._weights, role, tensor)
            spec = PackSpec(tensor, format, paired_head_size, input_norm, self._norm_offset)
        return self._load(spec, bias)

    def _load(self, spec: PackSpec, bias: Bias = None) -> Matrix:
        rows, columns = spec.shape
        if spec not in self.offsets:
            self.offsets[spec] = self.packed_bytes
            self.packed_bytes += spec.size
        return Matrix(spec.format, rows, columns, self.offsets[spec], bias)

    def _tensor(self, name: str, *shape: int) -> TensorInfo:
        if (tensor := self.tensors.get(name)) is None:
            raise ModelError(f"{self._path}: tensor {name} is missing")
        if self.is_gguf and _squeezed(tensor.shape) == _squeezed(shape):
            tensor = replace(tensor, shape=shape)
        if tensor.shape != shape:
            problem = f"has the shape {tensor.shape}, but the model needs {shape}"
            raise ModelError(f"{tensor.file}: tensor {tensor.name} {problem}")
        tensor.check_readable()
        self._unused.discard(name)
        return tensor


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
