"""A checkpoint's tensors as an architecture asks for them: by name, with their shapes checked."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Weights
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.formats.gguf.tensor_names import named_tensors
from stoker.models.tensors import TensorInfo
from stoker.runtimes.native.weights.packing import Packing, Role, choose_format, split_rotary_pairs


class Parameters:
    """Names and values are those of Hugging Face checkpoints, whatever the format. Two orders of rows may differ."""

    def __init__(
        self, checkpoint: Checkpoint, weights: str, norm_offset: float, packed: Callable[[Packing], NDArray[np.uint8]]
    ) -> None:
        self.checkpoint = checkpoint
        self.packings: dict[Packing, None] = {}  # in order of first use
        self._is_gguf = checkpoint.format == "gguf"
        # Whether the rotary pairs of queries and keys lie side by side.
        self.paired = self._is_gguf and checkpoint.config["model_type"] in ("llama", "smollm3")
        # Whether a delta net's value head h uses key head h % key_heads, rather than h // ratio.
        self.tiled_value_heads = self._is_gguf
        self._norm_offset = norm_offset
        self._weights = weights
        self._packed = packed
        self._tensors = named_tensors(checkpoint)
        self._unused = set(self._tensors)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return self.array(name, size)

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        values = self._tensor(name, *shape).floats()
        # Undo what the converter has computed in advance.
        if self._is_gguf and name.endswith("A_log"):
            with np.errstate(all="ignore"):
                return np.log(-values)
        if self._is_gguf and "norm" in name and not name.endswith("linear_attn.norm.weight"):
            return values - np.float32(self._norm_offset)
        return values

    def linear(
        self, module: str, rows: int, columns: int, *, role: Role = "other", norm: str = "", paired_head_size: int = 0
    ) -> Weights:
        """A module's matrix, with its bias if it has one. `norm` is the module that feeds it."""
        tensor = self._tensor(f"{module}.weight", rows, columns)
        bias = self.vector(f"{module}.bias", rows) if self.has(f"{module}.bias") else None
        if bias is not None and paired_head_size:
            bias = split_rotary_pairs(bias, paired_head_size)
        return self._matrix(tensor, role, norm, paired_head_size, bias)

    def convolution(self, module: str, rows: int, kernel: tuple[int, ...]) -> Weights:
        """One whose windows do not overlap, as a matrix over each window's values."""
        tensor = replace(self._tensor(f"{module}.weight", rows, *kernel), shape=(rows, math.prod(kernel)))
        return self._matrix(tensor, "unrounded", bias=self.vector(f"{module}.bias", rows))

    def transposed(self, name: str, rows: int, columns: int) -> Weights:
        """A matrix that is stored column by column. It keeps its type."""
        tensor = self._tensor(name, columns, rows)
        return self._weights_of(Packing(tensor, tensor.type, transposed=True))

    def fused(self, module: str, parts: Sequence[tuple[int, Role]], columns: int, *, norm: str = "") -> list[Weights]:
        """The matrices that one module holds below each other, each given as (rows, role)."""
        *starts, total = itertools.accumulate((rows for rows, _ in parts), initial=0)
        tensor = self._tensor(f"{module}.weight", total, columns)
        bias = self.vector(f"{module}.bias", total) if self.has(f"{module}.bias") else None
        return [
            self._matrix(tensor.part(start, rows), role, norm, 0, None if bias is None else bias[start : start + rows])
            for start, (rows, role) in zip(starts, parts, strict=True)
        ]

    def experts(
        self, module: str, count: int, hidden: int, inner: int, *, norm: str = ""
    ) -> list[tuple[Weights, Weights, Weights]]:
        """Each expert's gate, up and down. `module` holds them all, like model.layers.0.mlp.experts."""

        def stack(name: str, rows: int, columns: int, each: int = 1) -> list[TensorInfo]:
            if not self.has(f"{module}.{name}"):
                return [self._tensor(f"{module}.{index}.{name}.weight", rows, columns) for index in range(count)]
            tensor = self._tensor(f"{module}.{name}", count, each * rows, columns)
            return [tensor.part(index * rows, rows) for index in range(each * count)]

        if self.has(f"{module}.gate_up_proj"):
            both = stack("gate_up_proj", inner, hidden, each=2)
            gates, ups = both[::2], both[1::2]
        else:
            gates, ups = stack("gate_proj", inner, hidden), stack("up_proj", inner, hidden)
        return [
            (self._matrix(gate, "other", norm), self._matrix(up, "other", norm), self._matrix(down, "down"))
            for gate, up, down in zip(gates, ups, stack("down_proj", hidden, inner), strict=True)
        ]

    def ignore(self, suffix: str) -> None:
        self._unused = {name for name in self._unused if not name.endswith(suffix)}

    def ignore_module(self, module: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(f"{module}.")}

    def check_all_used(self) -> None:
        """A tensor that nothing reads belongs to a feature that we would silently leave out."""
        if self._unused:
            tensor = self._tensors[min(self._unused)]
            raise ModelError(f"{tensor.file}: tensor {tensor.name} is not part of a supported architecture")

    def _matrix(
        self,
        tensor: TensorInfo,
        role: Role,
        norm: str = "",
        paired_head_size: int = 0,
        bias: NDArray[np.float32] | None = None,
    ) -> Weights:
        if self._is_gguf:
            packing = Packing(tensor, tensor.type, paired_head_size)
        else:
            input_norm = self._tensor(f"{norm}.weight", tensor.shape[1]) if norm else None
            format = choose_format(self._weights, role, tensor)
            packing = Packing(tensor, format, paired_head_size, input_norm, self._norm_offset)
        return self._weights_of(packing, bias)

    def _weights_of(self, packing: Packing, bias: NDArray[np.float32] | None = None) -> Weights:
        rows, columns = packing.shape
        self.packings[packing] = None
        return Weights(self._packed(packing), packing.format, rows, columns, bias)

    def _tensor(self, name: str, *shape: int) -> TensorInfo:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"{self.checkpoint.path}: tensor {name} is missing")
        if self._is_gguf and _squeezed(tensor.shape) == _squeezed(shape):
            tensor = replace(tensor, shape=shape)
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.file}: tensor {tensor.name} has the shape {tensor.shape}, but the model needs {shape}"
            )
        tensor.check_readable()
        self._unused.discard(name)
        return tensor


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
