"""Gives a graph the checkpoint's tensors by Hugging Face name, and checks their shapes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.graph.operations import Expert, Matrix
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import GGUF_NAMES
from stoker.models.formats.gguf.translation import named_tensors
from stoker.models.formats.mlx import channels_first, norms_include_offset
from stoker.models.tensors import TensorInfo
from stoker.runtimes.native.weights.packing import PackSpec, Role, choose_format, split_rotary_pairs, stored_format
from stoker.runtimes.native.weights.views import View

Bias = NDArray[np.float32] | None


class ExpertLayout(NamedTuple):
    """How a family's safetensors name and arrange its experts. The default names are accepted too."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    gate_up: str = "gate_up_proj"  # both in one tensor
    interleaved: bool = False  # whether the rows of `gate_up` alternate, instead of being two halves
    transposed: bool = False  # whether a stack without `.weight` in its name is [experts, columns, rows]
    bias: bool = False


DEFAULT_LAYOUT = ExpertLayout()


class LoraTarget(NamedTuple):
    """The rows of a linear layer that one matrix holds."""

    module: str
    shape: tuple[int, ...]  # of the whole layer
    runs: tuple[range, ...]


class Parameters:
    def __init__(self, checkpoint: Checkpoint, weights: str, norm_offset: float) -> None:
        if checkpoint.unsupported:
            raise ModelError(f"{checkpoint.path}: {checkpoint.unsupported}")
        self.tensors = named_tensors(checkpoint)
        self.offsets: dict[PackSpec, int] = {}  # The matrices are packed in order of first use.
        self.packed_bytes = 0
        self.is_gguf = checkpoint.format == "gguf"
        gguf = GGUF_NAMES.get(checkpoint.model_type)
        self.interleaved_rope = self.is_gguf and gguf is not None and gguf.interleaved_rope
        self.gguf_architecture = gguf.architecture if gguf else ""
        self.lora_targets: list[LoraTarget] = []  # by `Matrix.target`
        # An adapter need not be in its model's format, so these two say by module how GGUF reorders it. The first has
        # the queries and keys. The second has the original index of each row and of each column.
        self.rope_head_sizes: dict[str, int] = {}
        self.gguf_orders: dict[str, tuple[NDArray[np.intp], NDArray[np.intp]]] = {}
        self._norm_offset = norm_offset
        self._offset_included = self.is_gguf or norms_include_offset(self.tensors)
        self._weights = weights
        self._path = checkpoint.path
        self._unused = set(self.tensors)

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._tensor(name, *shape).floats()

    def norm_weight(self, module: str, size: int) -> NDArray[np.float32]:
        weight, offset = self.array(f"{module}.weight", size), np.float32(self._norm_offset)
        return (weight - offset if self._offset_included else weight) + offset

    def linear(
        self, module: str, rows: int, columns: int, *, role: Role = "other", norm: str = "", paired_head_size: int = 0
    ) -> Matrix:
        """`norm` names the module that produces its input."""
        tensor = self._tensor(f"{module}.weight", rows, columns)
        bias = self.array(f"{module}.bias", rows) if f"{module}.bias" in self.tensors else None
        if bias is not None and paired_head_size:
            bias = split_rotary_pairs(bias, paired_head_size)
        view = View.of(tensor)
        name = "lm_head" if (role, module) == ("head", "model.embed_tokens") else module  # They may be tied.
        return self._as_target(self._matrix(view, role, norm, paired_head_size, bias), name, view)

    def convolution(self, module: str, rows: int, kernel: tuple[int, ...]) -> Matrix:
        """Returns a patch embedding's convolution, as a matrix over a flattened patch."""
        tensor = replace(self._tensor(f"{module}.weight", rows, *kernel), shape=(rows, math.prod(kernel)))
        bias = self.array(f"{module}.bias", rows) if f"{module}.bias" in self.tensors else None
        return self._matrix(View.of(tensor), "unquantized", bias=bias)

    def table(self, name: str, *shape: int) -> Matrix:
        """Returns a stack of embedding tables as one, in its stored type."""
        tensor = replace(self._tensor(name, *shape), shape=(math.prod(shape[:-1]), shape[-1]))
        return self._matrix(View.of(tensor), "unquantized")

    def transposed(self, name: str, rows: int, columns: int) -> Matrix:
        view = View.of(self._tensor(name, columns, rows), transposed=range(rows)).read_as("F32")
        return self._load(PackSpec(view, stored_format(view)))

    def fused(self, module: str, parts: Sequence[tuple[int, Role]], columns: int, *, norm: str = "") -> list[Matrix]:
        """Splits a fused module into its matrices, each given as (rows, role)."""
        *starts, total = itertools.accumulate((rows for rows, _ in parts), initial=0)
        return [
            self.select(module, (total, columns), range(start, start + rows), role=role, norm=norm)
            for start, (rows, role) in zip(starts, parts, strict=True)
        ]

    def select(
        self,
        module: str,
        shape: tuple[int, ...],
        rows: Iterable[int],
        *,
        role: Role = "other",
        norm: str = "",
        transposed: bool = False,
    ) -> Matrix:
        """Returns the matrix of any `rows` of a module with their biases, or its transpose without them.

        `shape` is the stored one, and rows are counted through all of its dimensions but the last.
        """
        view = View.of(self._tensor(f"{module}.weight", *shape), rows, range(shape[-1]) if transposed else None)
        has_bias = not transposed and f"{module}.bias" in self.tensors
        bias = view.select(self.array(f"{module}.bias", *shape[:-1])) if has_bias else None
        return self._as_target(self._matrix(view, role, norm, bias=bias), module, view)

    def experts(
        self,
        module: str,
        count: int,
        hidden: int,
        inner: int,
        *,
        norm: str = "",
        layout: ExpertLayout = DEFAULT_LAYOUT,
    ) -> list[Expert]:
        """Returns each expert's gate, up and down matrices, whether they are stored apart or stacked."""
        if f"{module}.experts.down_proj.weight" in self.tensors:  # MLX always gives them a module of their own
            module += ".experts"

        def find(kind: str) -> str:
            names = (getattr(layout, kind), getattr(DEFAULT_LAYOUT, kind))
            forms = ("{}.{}", "{}.{}.weight", "{}.0.{}.weight")
            return next((name for name in names for form in forms if form.format(module, name) in self.tensors), "")

        def load(kind: str, shape: tuple[int, int], rows: range) -> list[tuple[View, Bias]]:
            return self._expert_views(module, find(kind) or getattr(layout, kind), (count, *shape), rows, layout)

        if find("gate_up"):
            both = range(2 * inner)
            halves = (both[::2], both[1::2]) if layout.interleaved else (both[:inner], both[inner:])
            gates, ups = (load("gate_up", (2 * inner, hidden), half) for half in halves)
        else:
            gates, ups = (load(kind, (inner, hidden), range(inner)) for kind in ("gate", "up"))
        downs = load("down", (hidden, inner), range(hidden))
        return [
            Expert(
                self._matrix(gate, "other", norm, bias=gate_bias),
                self._matrix(up, "other", norm, bias=up_bias),
                self._matrix(down, "down", bias=down_bias),
            )
            for (gate, gate_bias), (up, up_bias), (down, down_bias) in zip(gates, ups, downs, strict=True)
        ]

    def has_module(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self.tensors)

    def ignore(self, suffix: str) -> None:
        self._unused = {name for name in self._unused if not name.endswith(suffix)}

    def ignore_module(self, module: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(f"{module}.")}

    def check_all_used(self) -> None:
        """Raises if a tensor was never read, because it belongs to a feature that is not implemented."""
        if self._unused:
            tensor = self.tensors[min(self._unused)]
            raise ModelError(f"{tensor.file}: tensor {tensor.name} is not part of a supported architecture")

    def _expert_views(
        self, module: str, name: str, shape: tuple[int, int, int], rows: range, layout: ExpertLayout
    ) -> list[tuple[View, Bias]]:
        """Returns `rows` of one projection for each expert. `shape` is [experts, rows, columns]."""
        count, height, width = shape
        stack = f"{module}.{name}"
        if stack in self.tensors and layout.transposed and not self.is_gguf:
            tensor = self._tensor(stack, count, width, height)
            views = [View.of(tensor, range(index * width, (index + 1) * width), rows) for index in range(count)]
        elif stack in self.tensors or f"{stack}.weight" in self.tensors:
            tensor = self._tensor(stack if stack in self.tensors else f"{stack}.weight", *shape)
            starts = range(0, count * height, height)
            views = [View.of(tensor, range(start + rows.start, start + rows.stop, rows.step)) for start in starts]
        else:
            views = [View.of(self._tensor(f"{module}.{i}.{name}.weight", height, width), rows) for i in range(count)]
        biases = np.zeros((count, 0), np.float32)
        if f"{module}.0.{name}.bias" in self.tensors:
            biases = np.stack([self.array(f"{module}.{index}.{name}.bias", height) for index in range(count)])
        elif layout.bias:
            biases = self.array(f"{stack}.bias" if f"{stack}.bias" in self.tensors else f"{stack}_bias", count, height)
        if not layout.bias:
            if biases.any():  # AutoGPTQ gives every matrix a bias of zeros
                raise ModelError(f"{self._path}: the experts of {module} have biases, but this architecture has none")
            return [(view, None) for view in views]
        return list(zip(views, np.ascontiguousarray(biases[:, rows.start : rows.stop : rows.step]), strict=True))

    def _matrix(self, view: View, role: Role, norm: str = "", paired_head_size: int = 0, bias: Bias = None) -> Matrix:
        if self.is_gguf:
            spec = PackSpec(view, stored_format(view), paired_head_size)
        else:
            input_norm = self._tensor(f"{norm}.weight", view.shape[1]) if norm else None
            format = choose_format(self._weights, role, view)
            view = view.read_as(format)
            spec = PackSpec(
                view, format, paired_head_size, input_norm, 0 if self._offset_included else self._norm_offset
            )
        return self._load(spec, bias)

    def _as_target(self, matrix: Matrix, module: str, view: View) -> Matrix:
        if view.transposed is not None:
            return matrix
        self.lora_targets.append(LoraTarget(module, view.tensor.shape, view.runs))
        return matrix._replace(target=len(self.lora_targets) - 1)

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
        tensor = channels_first(tensor, shape)
        if tensor.shape != shape:
            problem = f"has the shape {tensor.shape}, but the model needs {shape}"
            raise ModelError(f"{tensor.file}: tensor {tensor.name} {problem}")
        tensor.check_readable()
        self._unused.discard(name)
        return tensor


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
