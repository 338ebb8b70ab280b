"""Quantizes a matrix and lays it out in the strips that the kernels read (see `csrc/common/constants.h`)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import BLOCK_TOKENS, STRIP_ROWS
from stoker.graph.graph import Graph
from stoker.graph.operations import Matrix
from stoker.models.formats.quantized.tensor import QuantizedTensor
from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS, TensorInfo, to_floats
from stoker.portable_math import mean_rows
from stoker.runtimes.native.backend import Step, StepSequence
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.weights.layouts import interleave
from stoker.runtimes.native.weights.views import View

Element = TypeVar("Element", bound=np.generic)

_BATCH_VALUES = 1 << 21

Role = Literal["embedding", "head", "value", "encoder_value", "down", "router", "unquantized", "other"]

# For each `--weights` value and role, the first format whose block size divides a row is used. Errors in the head,
# the values and the MLP output hurt most, so q4 gives them more bits. Quantizing an encoder's values causes half of
# a short text's error, so q8 leaves them in floats.
_RECIPES: dict[str, dict[Role, tuple[str, ...]]] = {
    "bf16": {"other": ()},
    "q8": {"other": ("Q8_0",), "encoder_value": ()},
    "q4": {
        "other": ("Q4_K", "Q5_0"),
        "head": ("Q6_K", "Q8_0"),
        "value": ("Q6_K", "Q8_0"),
        "encoder_value": ("Q8_0",),
        "down": ("Q5_K", "Q5_0"),
    },
}


@dataclass(frozen=True)
class PackSpec:
    """Everything that determines a packed matrix's bytes."""

    view: View
    format: str
    paired_head_size: int = 0  # if set, the rows are heads of this size with adjacent RoPE pairs
    input_norm: TensorInfo | None = None  # its weights tell the quantizer which columns have large activations
    norm_offset: float = 0  # what the model adds to those weights

    @property
    def tensor(self) -> TensorInfo:
        return self.view.tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.view.shape

    @property
    def key(self) -> tuple[object, ...]:
        """Identifies the matrix within a pack. It leaves out the paths, since one file may have several."""
        tensors = [(one.name, one.type, one.shape, one.offset) for one in (self.tensor, self.input_norm) if one]
        quantization = self.tensor.key if isinstance(self.tensor, QuantizedTensor) else ()
        return tensors, quantization, self.view.runs, self.view.transposed, self.paired_head_size, self.norm_offset

    @property
    def size(self) -> int:
        return packed_size(self.format, *self.shape)


def packed_size(format: str, rows: int, columns: int) -> int:
    """Returns a matrix's bytes, with its last strip padded."""
    block = QUANT_BLOCKS[format]
    return (rows + -rows % STRIP_ROWS) * (columns // block.values) * block.size


def pack(spec: PackSpec, cpu: CpuBackend) -> Iterator[NDArray[np.uint8]]:
    """Yields small pieces, so that packing needs little memory."""
    tensor = spec.tensor
    columns = spec.shape[1]
    if spec.view.transposed is not None and tensor.type not in FLOAT_TYPES:
        yield _transpose_blocks(spec.view, spec.view.transposed, cpu)
        return
    unit = STRIP_ROWS * (spec.paired_head_size or 1)
    batch = max(1, _BATCH_VALUES // (columns * unit)) * unit
    importance = _importance(spec.input_norm, spec.norm_offset, columns)
    for rows in spec.view.batches(batch):
        if spec.paired_head_size:
            rows = split_rotary_pairs(rows, spec.paired_head_size)
        rows = _pad(rows)
        if spec.format == tensor.type:
            yield interleave(rows, tensor.type)
        elif spec.format == "BF16":
            yield interleave(_round_to_bf16(to_floats(rows, tensor.type)), "BF16")
        else:
            block = QUANT_BLOCKS[spec.format]
            packed = np.empty(len(rows) * columns // block.values * block.size, np.uint8)
            cpu.quantize(to_floats(rows, tensor.type), importance, spec.format, packed)
            yield packed


def _transpose_blocks(view: View, columns: range, cpu: CpuBackend) -> NDArray[np.uint8]:
    """Returns a small part of a quantized GGUF tensor in F16. The kernels' embedding lookup decodes every type."""
    count, type = view.shape[1], view.tensor.type
    rows = next(replace(view, transposed=None).batches(count))
    graph = Graph()
    graph.mark_output(output := graph.embed(Matrix(type, count, view.tensor.shape[-1], 0)))
    program = cpu.compile(graph, interleave(_pad(rows), type))
    sequence = StepSequence(count, 0, np.zeros(count // BLOCK_TOKENS + 1, np.int32), None, 0, count)
    program.run(Step(list(range(count)), [sequence]), cpu.allocate_kv(1, 4))
    values = program.read(output)[:, columns.start : columns.stop : columns.step].T
    halves = np.ascontiguousarray(values.clip(-65504, 65504), "<f2")
    return interleave(_pad(halves.view(np.uint8)), "F16")


def _pad(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    padding = -len(rows) % STRIP_ROWS
    return np.pad(rows, [(0, padding), (0, 0)]) if padding else rows


def split_rotary_pairs(rows: NDArray[Element], head_size: int) -> NDArray[Element]:
    """Reorders adjacent RoPE pairs for the kernels, which pair dimension i with i + head_size / 2."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _round_to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(np.uint8)


def _importance(norm: TensorInfo | None, offset: float, columns: int) -> NDArray[np.float32]:
    if norm is None:
        return np.ones(columns, np.float32)
    squares = np.square(norm.floats() + offset, dtype=np.float64)
    return np.asarray(squares / (mean_rows(squares) or 1) + 0.1, np.float32)


def stored_format(view: View) -> str:
    """Returns the tensor's own type, unless transposing breaks up its blocks."""
    type = view.tensor.type
    return type if view.transposed is None or type in FLOAT_TYPES else "F16"


def choose_format(weights: str, role: Role, view: View) -> str:
    tensor, columns = view.read_as("F32").tensor, view.shape[1]
    if role in ("router", "unquantized"):  # small matrices, whose errors would change routing or affect every value
        return tensor.type
    if isinstance(tensor, QuantizedTensor) and view.transposed is None and (layout := tensor.kept_layout(weights)):
        return layout
    recipe = _RECIPES[weights]
    fitting = (name for name in recipe.get(role, recipe["other"]) if columns % QUANT_BLOCKS[name].values == 0)
    return next(fitting, "F16" if tensor.type == "F16" else "BF16")
