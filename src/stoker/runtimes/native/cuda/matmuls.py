"""Translates the operations that multiply by weights, with the quantizing of their inputs, into kernel launches."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from stoker.errors import DeviceError
from stoker.graph import operations as ops
from stoker.graph.operations import Activation, Buffer, Matrix
from stoker.models.tensors import FLOAT_TYPES
from stoker.runtimes.native.cuda.compiler import EXPERTS, ROWWISE, matmul_module
from stoker.runtimes.native.cuda.launches import ACTIVATIONS, LaunchList, Rows

AnyLinear = ops.Linear | ops.GatedLinear | ops.AddLinear

QUANT_GROUP = 32
NOT_QUANTIZED = bytes(32)  # an absent `QuantizedRows`
_STORE, _ADD, _MULTIPLY = range(3)  # a matmul's epilogue
_MAX_PRODUCTS = 4
_MAX_EXPERTS = 4096
# The most tokens for each kernel. Larger tiles reuse more, but with few tokens they would leave most of the GPU idle.
_KERNELS = {"matmul_few": 4, "matmul_small": 32, "matmul_medium": 256, "matmul_large": 1 << 31}


class _Input(NamedTuple):
    x: Rows
    quantized: bytes
    kernel: str
    groups: int = 0  # the address of the experts' groups of rows
    group_items: int = 0  # the number of groups times the rows of a tile


class Matmuls:
    def __init__(self, launches: LaunchList) -> None:
        self._list = launches
        self._areas = itertools.cycle(("quantized", "also quantized"))  # A matmul can read one and write the other.
        self._already_quantized = b""  # where the last operation has quantized the next one's input

    def fuse_quantization(self, following: ops.Operation | None, output: Buffer) -> bytes:
        """Returns where a kernel must also write its output in int8, if the following operation needs that."""
        if not isinstance(following, AnyLinear) or following.x != output:
            return NOT_QUANTIZED
        self._already_quantized = self._room_to_quantize(self._list.rows(output), following.weight_matrices)
        return self._already_quantized

    def add_linear(self, op: AnyLinear, following: ops.Operation | None) -> None:
        rows, matrices = self._list.rows, op.weight_matrices
        x, quantized, self._already_quantized = rows(op.x), self._already_quantized, b""
        if not quantized and (quantized := self._room_to_quantize(x, matrices)) != NOT_QUANTIZED:
            self._list.add(ROWWISE, "quantize", x, x, quantized)
        source = _Input(x, quantized, _kernel_for(x.capacity))
        if isinstance(op, ops.AddLinear):
            self._multiply(source, matrices, [rows(op.residual)], _ADD)
        elif isinstance(op, ops.GatedLinear):
            self._multiply(source, [op.gate], [rows(op.output)], _STORE, op.activation)
            quantized = self.fuse_quantization(following, op.output)
            self._multiply(source, [op.up], [rows(op.output)], _MULTIPLY, op.activation, quantized)
        else:
            for first in range(0, len(matrices), _MAX_PRODUCTS):
                part = slice(first, first + _MAX_PRODUCTS)
                self._multiply(source, matrices[part], list(map(rows, op.outputs[part])), _STORE, op.activation)

    def add_experts(self, op: ops.Experts) -> None:
        launches, count = self._list, len(op.experts)
        if count > _MAX_EXPERTS:
            raise DeviceError(f"the CUDA backend takes at most {_MAX_EXPERTS} experts")
        x, chosen, weights, output = map(launches.rows, (op.x, op.chosen, op.weights, op.output))
        gates, ups, downs = zip(*op.experts, strict=True)
        copies = x.capacity * chosen.width
        # Tiles are sized for twice an expert's average rows. `matmul_few` is used only if the whole step fits it.
        kernel = _kernel_for(min(max(2 * copies // count, min(x.capacity, 32)), _KERNELS["matmul_medium"]))
        group_rows = launches.memory.device.kernel(matmul_module(gates[0].format), kernel).x
        max_groups = min(copies, count + copies // group_rows)
        groups, row_of = launches.reserve("groups", 12 * max_groups), launches.reserve("row_of", 4 * copies)
        launches.add(
            EXPERTS, "sort_by_expert", (bool(copies), 1), chosen, count, group_rows, max_groups, groups, row_of
        )

        sorted_rows = x._replace(capacity=copies + 3 * min(count, copies))  # Each expert's rows are padded to 4.
        hidden = launches.scratch_rows("hidden", sorted_rows, x.width)  # the experts' inputs, and later their outputs
        inner = launches.scratch_rows("inner", sorted_rows, gates[0].rows)
        first = _Input(hidden, self._room_to_quantize(hidden, gates + ups), kernel, groups, max_groups * group_rows)
        second = first._replace(x=inner, quantized=self._room_to_quantize(inner, downs))
        launches.add(EXPERTS, "copy_to_experts", x, x, row_of, chosen.width, hidden, first.quantized)
        self._multiply(first, gates, [inner], _STORE, op.activation)
        self._multiply(first, ups, [inner], _MULTIPLY, op.activation, second.quantized)
        self._multiply(second, downs, [hidden], _STORE)
        launches.add(EXPERTS, "sum_experts", x, hidden, row_of, weights, output)

    def _room_to_quantize(self, x: Rows, matrices: Sequence[Matrix]) -> bytes:
        if all(matrix.format in FLOAT_TYPES for matrix in matrices):
            return NOT_QUANTIZED
        rows = x.capacity + -x.capacity % 4
        groups = rows * x.width // QUANT_GROUP
        codes = self._list.reserve(next(self._areas), groups * (QUANT_GROUP + 8))
        scales = codes + groups * QUANT_GROUP
        return struct.pack("<4Q", codes, scales, scales + 4 * groups, rows)

    def _multiply(
        self,
        source: _Input,
        matrices: Sequence[Matrix],
        outputs: Sequence[Rows],
        epilogue: int,
        activation: Activation = "identity",
        quantized: bytes = NOT_QUANTIZED,
    ) -> None:
        """There is a matrix for each output, or with groups, one for each expert."""
        addresses = [output.address for output in outputs] + [0] * (_MAX_PRODUCTS - len(outputs))
        items = source.group_items or source.x.capacity, max(output.width for output in outputs), len(outputs)
        operands = source.x.packed() + source.quantized + quantized
        for format in dict.fromkeys(matrix.format for matrix in matrices):
            table = self._list.memory.matrix_table(matrices, format)
            rest = struct.pack("<6Q2i", table, source.groups, *addresses, epilogue, ACTIVATIONS[activation])
            self._list.add(matmul_module(format), source.kernel, items, operands + rest, spread=True)


def _kernel_for(tokens: int) -> str:
    return next(name for name, limit in _KERNELS.items() if tokens <= limit)
