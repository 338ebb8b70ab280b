"""Translates a graph's operations into kernel launches. The structs are those of `csrc/cuda/`."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from stoker._kernels import SEGMENT_KEYS, STRIP_ROWS
from stoker.errors import DeviceError
from stoker.graph import operations as ops
from stoker.graph.graph import Graph, assign_memory
from stoker.graph.operations import Activation, Buffer, KVCache, Matrix, RowLog
from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS
from stoker.runtimes.native.cuda.compiler import (
    EXPERTS,
    ROWWISE,
    Module,
    attention_module,
    delta_rule_module,
    matmul_module,
)
from stoker.runtimes.native.cuda.device import Device, Workspace
from stoker.runtimes.native.cuda.driver import Allocation, Argument, Launch

_ACTIVATIONS = {name: index for index, name in enumerate(get_args(Activation))}
_STORE, _ADD, _MULTIPLY = range(3)  # a matmul's epilogue
_MAX_PRODUCTS = 4
_MAX_EXPERTS = 4096
_QUANT_GROUP = 32
_NOT_QUANTIZED = bytes(32)
_MAX_PARTIALS_BYTES = 64 << 20  # Attention gives each segment a thread block only if their results fit in this.


class StepSize(NamedTuple):
    """Upper bounds on a step. One list of launches serves every step within them."""

    tokens: int
    selected: int
    sequences: int
    segments: int  # of attention's keys, in the longest sequence; 0 if there are too many tokens for that to matter


class Rows(NamedTuple):
    address: int
    count_address: int
    width: int
    capacity: int

    def packed(self) -> bytes:
        return struct.pack("<QQii", *self)


_ABSENT = Rows(0, 0, 0, 0)


class Constants:
    """A graph's weights and other arrays on the GPU. The small ones are copied when they are first asked for."""

    def __init__(self, device: Device, weights: np.ndarray[Any, Any]) -> None:
        self._device = device
        self._weights = device.hold(weights)
        self._held: dict[tuple[int, str], tuple[object, Allocation]] = {}  # It keeps each id's object alive.

    def array(self, values: Any, dtype: str = "float32") -> int:
        if values is None:
            return 0
        if (key := (id(values), dtype)) not in self._held:
            self._held[key] = values, self._device.hold(np.ascontiguousarray(values, dtype))
        return self._held[key][1].address

    def matrices(self, matrices: Sequence[Matrix], format: str) -> int:
        """Returns a table in which the matrices of other formats have no rows."""
        if (key := (hash(tuple(map(id, matrices))), format)) not in self._held:
            table = b"".join(self._entry(matrix) if matrix.format == format else bytes(24) for matrix in matrices)
            self._held[key] = matrices, self._device.hold(table)
        return self._held[key][1].address

    def _entry(self, matrix: Matrix) -> bytes:
        block = QUANT_BLOCKS[matrix.format]
        size = (matrix.rows + -matrix.rows % STRIP_ROWS) * (matrix.columns // block.values) * block.size
        if matrix.offset + size > self._weights.size:
            raise ValueError("a matrix of that shape does not fit in the packed weights")
        address = self._weights.address + matrix.offset
        return struct.pack("<QQii", address, self.array(matrix.bias), matrix.rows, matrix.columns)


class Translator:
    """Lists the launches of one section, for one size of step. It reserves the memory that they use."""

    def __init__(
        self, device: Device, graph: Graph, constants: Constants, workspace: Workspace, step: int, size: StepSize
    ) -> None:
        self.launches: list[Launch] = []
        self._device = device
        self._graph = graph
        self._allocations = assign_memory(graph.buffers)
        self._constants = constants
        self._workspace = workspace
        self._step = step  # its address
        self._size = size
        self._next: ops.Operation | None = None
        self._quantized = b""  # what the last operation has quantized for the next
        self._quantized_areas = 0

    def translate(self, section: int) -> list[Launch]:
        operations = self._graph.sections[section]
        for operation, self._next in zip(operations, [*operations[1:], None], strict=False):
            self._add(operation)
        return self.launches

    def _add(self, op: ops.Operation) -> None:
        rows, step, array, per_value = self._rows, self._step, self._constants.array, self._per_value
        match op:
            case ops.Embed(table, output):
                matrices = self._constants.matrices([table], table.format)
                per_value(matmul_module(table.format), "embed", rows(output), step, matrices, rows(output))
            case ops.Zeros(output):
                per_value(ROWWISE, "zeros", rows(output), rows(output))
            case ops.InputEmbeds(x):
                per_value(ROWWISE, "input_embeds", rows(x), step, rows(x))
            case ops.GatherRows(x, output):
                per_value(ROWWISE, "gather_rows", rows(output), step, rows(x), rows(output))
            case ops.Concat(parts, output):
                to = 0
                for x, first, count in parts:
                    self._launch(
                        ROWWISE, "copy_columns", (rows(x).capacity, count), rows(x), first, count, rows(output), to
                    )
                    to += count
            case ops.RmsNorm(x, weight, epsilon, output) if len(weight) == rows(x).width:
                arguments = rows(x), array(weight), float(epsilon), rows(output), self._quantize_for_next(output)
                self._launch(ROWWISE, "rms_norm", (rows(x).capacity, 1), *arguments)
            case ops.RmsNorm(x, weight, epsilon, output):
                items = rows(x).capacity, rows(x).width // len(weight)
                self._launch(
                    ROWWISE, "rms_norm_heads", items, rows(x), array(weight), len(weight), float(epsilon), rows(output)
                )
            case ops.LayerNorm(x, weight, bias, epsilon, output):
                items = rows(x).capacity, 1
                self._launch(
                    ROWWISE, "layer_norm", items, rows(x), array(weight), array(bias), float(epsilon), rows(output)
                )
            case ops.Pointwise(x, pre_scale, activation, post_scale, times, plus, output):
                function = float(pre_scale), _ACTIVATIONS[activation], float(post_scale)
                per_value(ROWWISE, "pointwise", rows(output), rows(x), *function, rows(times), rows(plus), rows(output))
            case ops.Linear() | ops.GatedLinear() | ops.AddLinear():
                self._linear(op)
            case ops.Route(scores, scales, normalize, chosen, weights):
                items = rows(scores).capacity, 1
                self._launch(
                    EXPERTS, "route", items, rows(scores), array(scales), normalize, rows(chosen), rows(weights)
                )
            case ops.Experts():
                self._experts(op)
            case ops.RopeTable(frequencies, axes, magnitude, output):
                constants = array(frequencies), array(axes, "int32"), float(magnitude)
                per_value(ROWWISE, "rope_table", rows(output), step, *constants, rows(output))
            case ops.Rope(x, table, head_size):
                items = rows(x).capacity, rows(x).width // head_size
                self._launch(ROWWISE, "rope", items, rows(x), rows(table), head_size)
            case ops.StoreKV(keys, values, cache):
                module, items = attention_module(cache.head_size, cache.bits), (self._size.tokens, 2 * cache.heads)
                self._launch(module, "store_kv", items, step, rows(keys), rows(values), _pack_cache(cache))
            case ops.Attention():
                self._attention(op)
            case ops.Convolution(x, taps, bias, activation, log, output):
                kernel = array(taps), len(taps), array(bias), _ACTIVATIONS[activation]
                per_value(ROWWISE, "convolution", rows(x), step, rows(x), *kernel, _pack_log(log), rows(output))
                self._log_rows(rows(x), log)
            case ops.DeltaRule():
                self._delta_rule(op)
            case ops.PreviousRows(source, log, output):
                per_value(ROWWISE, "previous_rows", rows(output), step, rows(source), _pack_log(log), rows(output))
            case ops.LogRows(x, log):
                self._log_rows(rows(x), log)
            case _:
                raise DeviceError(f"the CUDA backend has no operation {type(op).__name__}")

    def _rows(self, buffer: Buffer | None) -> Rows:
        if buffer is None:
            return _ABSENT
        info = self._graph.buffers[buffer]
        capacity = self._size.selected if info.gathered else self._size.tokens
        address = self._workspace.reserve(self._allocations[buffer], 4 * capacity * info.width)
        return Rows(address, self._step + 4 * info.gathered, info.width, capacity)  # A step starts with both counts.

    def _scratch_rows(self, name: str, like: Rows, width: int) -> Rows:
        return like._replace(address=self._workspace.reserve(name, 4 * like.capacity * width), width=width)

    def _launch(self, module: Module, name: str, items: tuple[int, ...], *arguments: Argument | Rows) -> None:
        x, y, z = (*items, 1)[:3]
        if x:
            packed = tuple(one.packed() if isinstance(one, Rows) else one for one in arguments)
            self.launches.append(Launch(self._device.kernel(module, name), (x, y, z), packed))

    def _per_value(self, module: Module, name: str, over: Rows, *arguments: Argument | Rows) -> None:
        self._launch(module, name, (over.capacity, over.width), *arguments)

    def _log_rows(self, x: Rows, log: RowLog, *, only_drafts: bool = False) -> None:
        self._per_value(ROWWISE, "log_rows", x, self._step, x, _pack_log(log), only_drafts)

    def _room_to_quantize(self, x: Rows, matrices: Sequence[Matrix]) -> bytes:
        """Two areas take turns, since a matmul can read one while it writes the other."""
        if all(matrix.format in FLOAT_TYPES for matrix in matrices):
            return _NOT_QUANTIZED
        self._quantized_areas += 1
        rows = x.capacity + -x.capacity % 4
        groups = rows * x.width // _QUANT_GROUP
        codes = self._workspace.reserve(("quantized", self._quantized_areas % 2), groups * (_QUANT_GROUP + 8))
        scales = codes + groups * _QUANT_GROUP
        return struct.pack("<4Q", codes, scales, scales + 4 * groups, rows)

    def _quantize_for_next(self, output: Buffer) -> bytes:
        """Returns where a kernel should also write its output in int8, if the next operation needs that."""
        if not isinstance(self._next, ops.Linear | ops.GatedLinear | ops.AddLinear) or self._next.x != output:
            return _NOT_QUANTIZED
        self._quantized = self._room_to_quantize(self._rows(output), self._next.weight_matrices)
        return self._quantized

    def _linear(self, op: ops.Linear | ops.GatedLinear | ops.AddLinear) -> None:
        x, matrices = self._rows(op.x), op.weight_matrices
        if self._quantized:
            quantized, self._quantized = self._quantized, b""
        elif (quantized := self._room_to_quantize(x, matrices)) != _NOT_QUANTIZED:
            self._per_value(ROWWISE, "quantize", x, x, quantized)
        source = _MatmulInput(x, quantized, _matmul_kernel(x.capacity))
        if isinstance(op, ops.AddLinear):
            self._multiply(source, matrices, [self._rows(op.residual)], _ADD)
        elif isinstance(op, ops.GatedLinear):
            outputs = [self._rows(op.output)]
            self._multiply(source, [op.gate], outputs, _STORE, op.activation)
            self._multiply(source, [op.up], outputs, _MULTIPLY, quantized=self._quantize_for_next(op.output))
        else:
            for first in range(0, len(matrices), _MAX_PRODUCTS):
                part = slice(first, first + _MAX_PRODUCTS)
                self._multiply(source, matrices[part], list(map(self._rows, op.outputs[part])), _STORE, op.activation)

    def _multiply(
        self,
        source: "_MatmulInput",
        matrices: Sequence[Matrix],
        outputs: Sequence[Rows],
        epilogue: int,
        activation: Activation = "identity",
        quantized: bytes = _NOT_QUANTIZED,
    ) -> None:
        """There is a matrix for each output, or with groups, one for each expert."""
        addresses = [output.address for output in outputs] + [0] * (_MAX_PRODUCTS - len(outputs))
        items = source.group_items or source.x.capacity, max(output.width for output in outputs), len(outputs)
        for format in dict.fromkeys(matrix.format for matrix in matrices):
            table = self._constants.matrices(matrices, format)
            rest = struct.pack("<6Q2i", table, source.groups, *addresses, epilogue, _ACTIVATIONS[activation])
            self._launch(
                matmul_module(format), source.kernel, items, source.x.packed() + source.quantized + quantized + rest
            )

    def _experts(self, op: ops.Experts) -> None:
        x, chosen, count = self._rows(op.x), self._rows(op.chosen), len(op.experts)
        if count > _MAX_EXPERTS:
            raise DeviceError(f"the CUDA backend takes at most {_MAX_EXPERTS} experts")
        if not x.capacity:
            return
        gates, ups, downs = zip(*op.experts, strict=True)
        copies = x.capacity * chosen.width
        kernel = _matmul_kernel(min(max(2 * copies // count, min(x.capacity, 32)), 256))
        group_rows = self._device.kernel(matmul_module(gates[0].format), kernel).x
        max_groups = min(copies, count + copies // group_rows)
        groups = self._workspace.reserve("groups", 12 * max_groups)
        row_of = self._workspace.reserve("row_of", 4 * copies)
        self._launch(EXPERTS, "sort_by_expert", (1, 1), chosen, count, group_rows, max_groups, groups, row_of)

        sorted_rows = x._replace(capacity=copies + 3 * min(count, copies))  # Each expert's rows are padded to 4.
        hidden = self._scratch_rows("hidden", sorted_rows, x.width)  # the experts' inputs, and later their outputs
        inner = self._scratch_rows("inner", sorted_rows, gates[0].rows)
        first = _MatmulInput(
            hidden, self._room_to_quantize(hidden, gates + ups), kernel, groups, max_groups * group_rows
        )
        second = first._replace(x=inner, quantized=self._room_to_quantize(inner, downs))
        self._per_value(EXPERTS, "copy_to_experts", x, x, row_of, chosen.width, hidden, first.quantized)
        self._multiply(first, gates, [inner], _STORE, op.activation)
        self._multiply(first, ups, [inner], _MULTIPLY, quantized=second.quantized)
        self._multiply(second, downs, [hidden], _STORE)
        self._per_value(EXPERTS, "sum_experts", x, hidden, row_of, self._rows(op.weights), self._rows(op.output))

    def _attention(self, op: ops.Attention) -> None:
        queries, cache, size = self._rows(op.queries), op.cache, self._size
        module, heads = attention_module(cache.head_size, cache.bits), queries.width // cache.head_size
        segments = (
            min(size.segments, (cache.window + size.tokens) // SEGMENT_KEYS + 2) if cache.window else size.segments
        )
        segment_bytes = size.tokens * heads * 4 * (cache.head_size + 4)
        if segments * segment_bytes > _MAX_PARTIALS_BYTES:
            segments = 0
        partials = self._workspace.reserve("partials", max(segments, 1) * segment_bytes)
        rest = struct.pack("<Qf2i4x", partials, op.scale, op.first_position, segments)
        attention = queries.packed() + _pack_cache(cache) + rest
        tile_queries = self._device.kernel(module, "attend").x
        tiles = size.tokens * (heads // cache.heads) // tile_queries + size.sequences
        self._launch(
            module, "attend", (tiles * tile_queries, cache.heads, max(segments, 1)), self._step, attention, tiles
        )
        quantized = _NOT_QUANTIZED if cache.head_size % _QUANT_GROUP else self._quantize_for_next(op.output)
        self._launch(
            module, "finish_attention", (size.tokens, heads), self._step, attention, self._rows(op.output), quantized
        )

    def _delta_rule(self, op: ops.DeltaRule) -> None:
        rows, array, state = self._rows, self._constants.array, op.state
        module, qkv, output = delta_rule_module(state.key_size), rows(op.qkv), rows(op.output)
        queries = self._scratch_rows("queries", qkv, state.key_heads * state.key_size)
        to_log = self._scratch_rows("to_log", qkv, state.log.width)
        inputs = queries.packed() + to_log.packed() + struct.pack("<2i", state.value_heads, state.value_size)
        gates = rows(op.decays), rows(op.beta), array(op.decay_rates), array(op.decay_biases)
        parts = 2 * state.key_heads + state.value_heads + 1
        self._launch(module, "prepare_delta_rule", (qkv.capacity, parts), qkv, *gates, inputs)
        where = array(op.key_head_of, "int32"), state.offset, _pack_log(state.log)
        self._launch(module, "delta_rule", (self._size.sequences, output.width), self._step, inputs, *where, output)
        self._log_rows(to_log, state.log, only_drafts=True)


class _MatmulInput(NamedTuple):
    x: Rows
    quantized: bytes
    kernel: str
    groups: int = 0  # the address of the experts' groups of rows
    group_items: int = 0  # the rows that they would have if all were full


def _matmul_kernel(tokens: int) -> str:
    """Larger tiles reuse more, but few tokens in them would leave most of the GPU idle."""
    limits = {"few": 4, "small": 64, "medium": 256}
    return "matmul_" + next((name for name, limit in limits.items() if tokens <= limit), "large")


def _pack_cache(cache: KVCache) -> bytes:
    return struct.pack("<2Q3i4x", cache.offset, cache.head_bytes, cache.heads, cache.window, cache.ring_blocks)


def _pack_log(log: RowLog) -> bytes:
    return struct.pack("<2Q", log.offset, log.width)
