"""Builds a graph, and checks every shape, so that no backend has to. A failed check raises ValueError."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker._kernels import BLOCK_TOKENS, LOGGED_TOKENS, MAX_DRAFT_TOKENS, MAX_HEAD_SIZE, MAX_WINDOWED_SPAN
from stoker.graph import operations as ops
from stoker.graph.operations import Activation, Buffer, DeltaState, Expert, Floats, KVCache, Matrix, RowLog, Scoring

MAX_TAPS = LOGGED_TOKENS - MAX_DRAFT_TOKENS
MAX_EXPERT_GROUPS = 32
_MISMATCH = "the operands differ in shape"


@dataclass
class BufferInfo:
    width: int
    gathered: bool  # whether it has a row for each of the step's selected rows, and not for each token
    section: int
    first_use: int  # Both are indices into the section's operations.
    last_use: int
    memory_group: int  # Only buffers of one group share memory.


class Routing(NamedTuple):
    chosen: Buffer
    weights: Buffer
    experts: int


class StepLimits(NamedTuple):
    """What a section's operations need of a step."""

    vocab_size: int
    input_embeds_width: int  # 0 if it takes none
    position_axes: int
    block_bytes: int
    slot_bytes: int
    max_span: int
    end_position: int  # Every block table must cover this many positions.


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class Graph:
    """Most methods append the operation of their name, and return the buffer of its result.

    A graph has one or more sections, such as a model and its MTP head. They are run separately, and share KV caches
    and logs but no buffers. Whatever outlasts a step lies in the pool's KV blocks, or in the sequence's own slot.
    """

    def __init__(self) -> None:
        self.sections: list[list[ops.Operation]] = [[]]
        self.buffers: list[BufferInfo] = []
        self.block_bytes = 0  # Both sizes are for all layers together.
        self.slot_bytes = 0
        # The most tokens in a step for a sequence with a slot. It can be raised until a ring is made.
        self.max_span = MAX_WINDOWED_SPAN
        self._memory_group = 0

    def begin_section(self, *, reuse_buffers: bool = False) -> None:
        """With `reuse_buffers`, it shares memory with the previous section, so each overwrites the other's outputs."""
        if not reuse_buffers:
            self._memory_group += 1
        self.sections.append([])

    def mark_output(self, x: Buffer) -> None:
        """Keeps `x` readable until its section runs again."""
        self.buffers[x].last_use = sys.maxsize

    def step_limits(self, section: int) -> StepLimits:
        operations = self.sections[section]
        return StepLimits(
            min((op.table.rows for op in operations if isinstance(op, ops.Embed)), default=2**31 - 1),
            max((self.buffers[op.x].width for op in operations if isinstance(op, ops.InputEmbeds)), default=0),
            max((max(op.axes) + 1 for op in operations if isinstance(op, ops.RopeTable)), default=0),
            self.block_bytes,
            self.slot_bytes,
            self.max_span,
            max((op.end_position for op in operations if isinstance(op, ops.Attention)), default=0),
        )

    def embed(self, table: Matrix) -> Buffer:
        self._add(ops.Embed(table, output := self._new(table.columns)))
        return output

    def zeros(self, width: int) -> Buffer:
        self._add(ops.Zeros(output := self._new(width)))
        return output

    def input_embeds(self, x: Buffer) -> Buffer:
        widths = {self.buffers[op.x].width for op in self.sections[-1] if isinstance(op, ops.InputEmbeds)}
        _require(widths <= {self._token_width(x)}, "a section's input embeddings must have one width")
        self._add(ops.InputEmbeds(x))
        return x

    def gather_rows(self, x: Buffer) -> Buffer:
        self._add(ops.GatherRows(x, output := self._new(self._token_width(x), gathered=True)))
        return output

    def concat(self, parts: Sequence[tuple[Buffer, int, int]]) -> Buffer:
        _require(parts, "concat needs at least one part")
        widths, gathered = self._read(*(x for x, _, _ in parts))
        for (_, first, count), width in zip(parts, widths, strict=True):
            _require(0 <= first < first + count <= width, "a part of concat is outside its buffer")
        self._add(ops.Concat(tuple(parts), output := self._new(sum(count for _, _, count in parts), gathered)))
        return output

    def rms_norm(self, x: Buffer, weight: Floats, epsilon: float) -> Buffer:
        (width,), gathered = self._read(x)
        size = len(weight)
        fits = size == width or (size and size % 16 == 0 and width % size == 0)
        _require(fits, "a norm's weight does not match its input")
        self._add(ops.RmsNorm(x, weight, epsilon, output := self._new(width, gathered)))
        return output

    def layer_norm(self, x: Buffer, weight: Floats, bias: Floats, epsilon: float) -> Buffer:
        (width,), gathered = self._read(x)
        _require(len(weight) == len(bias) == width, "a norm's weight does not match its input")
        self._add(ops.LayerNorm(x, weight, bias, epsilon, output := self._new(width, gathered)))
        return output

    def pointwise(
        self,
        x: Buffer,
        pre_scale: float = 1,
        activation: Activation = "identity",
        post_scale: float = 1,
        times: Buffer | None = None,
        plus: Buffer | None = None,
    ) -> Buffer:
        (own, *others), gathered = self._read(*(one for one in (x, times, plus) if one is not None))
        width = max([own, *others])
        _require(own in (1, width) and all(other == width for other in others), _MISMATCH)
        output = self._new(width, gathered)
        self._add(ops.Pointwise(x, pre_scale, activation, post_scale, times, plus, output))
        return output

    def clamp(self, x: Buffer, low: float, high: float) -> Buffer:
        _require(low <= high, "a clamp's bounds are not in order")
        (width,), gathered = self._read(x)
        self._add(ops.Clamp(x, low, high, output := self._new(width, gathered)))
        return output

    def linear(self, x: Buffer, matrices: Sequence[Matrix], activation: Activation = "identity") -> list[Buffer]:
        _require(matrices, "linear needs at least one matrix")
        (width,), gathered = self._read(x)
        for matrix in matrices:
            _check_matrix(matrix, matrix.rows, width)
        outputs = [self._new(matrix.rows, gathered) for matrix in matrices]
        self._add(ops.Linear(x, tuple(matrices), activation, tuple(outputs)))
        return outputs

    def gated_linear(self, x: Buffer, gate: Matrix, up: Matrix, activation: Activation) -> Buffer:
        (width,), gathered = self._read(x)
        for matrix in (gate, up):
            _check_matrix(matrix, gate.rows, width)
        self._add(ops.GatedLinear(x, gate, up, activation, output := self._new(gate.rows, gathered)))
        return output

    def add_linear(self, residual: Buffer, x: Buffer, matrix: Matrix) -> Buffer:
        _require(residual != x, "a matrix's input cannot be its output")
        (rows, columns), _ = self._read(residual, x)
        _check_matrix(matrix, rows, columns)
        self._add(ops.AddLinear(x, matrix, residual))
        return residual

    def head_linear(self, x: Buffer, matrices: Sequence[Matrix]) -> Buffer:
        (width,), gathered = self._read(x)
        _require(matrices and width % len(matrices) == 0, "head_linear needs one matrix for each head")
        rows, columns = matrices[0].rows, min(matrices[0].columns, width // len(matrices))
        for matrix in matrices:
            _check_matrix(matrix, rows, columns)
        self._add(ops.HeadLinear(x, tuple(matrices), output := self._new(len(matrices) * rows, gathered)))
        return output

    def route(self, scores: Buffer, top_k: int, scales: Floats, scoring: Scoring = ops.SOFTMAX) -> Routing:
        (count,), gathered = self._read(scores)
        _require(len(scales) == count >= top_k, "the experts' scales or top_k do not match the router's scores")
        fits = scoring.bias is None or (scoring.function == "sigmoid" and len(scoring.bias) == count)
        _require(fits, "a selection bias needs sigmoid scores, and one value for each expert")
        if (groups := scoring.groups) != 1:
            fits = 0 < groups <= min(MAX_EXPERT_GROUPS, count // 2) and count % groups == 0
            _require(fits, f"the experts must form at most {MAX_EXPERT_GROUPS} equal groups of two or more")
        fits = scoring.top_groups <= groups and top_k <= scoring.top_groups * (count // groups)
        _require(fits, "the number of chosen groups of experts is out of range")
        chosen, weights = self._new(top_k, gathered), self._new(top_k, gathered)
        self._add(ops.Route(scores, scales, scoring, chosen, weights))
        return Routing(chosen, weights, count)

    def experts(self, x: Buffer, routing: Routing, experts: Sequence[Expert], activation: Activation) -> Buffer:
        (width, *_), gathered = self._read(x, routing.chosen, routing.weights)
        _require(len(experts) == routing.experts, "the number of experts does not match the router's scores")
        inner = experts[0].gate.rows
        for gate, up, down in experts:
            _check_matrix(gate, inner, width)
            _check_matrix(up, inner, width)
            _check_matrix(down, width, inner)
        output = self._new(width, gathered)
        self._add(ops.Experts(x, routing.chosen, routing.weights, tuple(experts), activation, output))
        return output

    def rope_table(
        self, frequencies: Floats, magnitude: float = 1, axes: Sequence[int] = (), growth: float = 0, period: int = 1
    ) -> Buffer:
        axes = tuple(axes) or (0,) * len(frequencies)
        _require(len(axes) == len(frequencies) and all(axis >= 0 for axis in axes), "each frequency needs an axis")
        _require(0 < period < 1 << 31, "the period of the queries' scale is out of range")
        output = self._new(2 * len(frequencies))
        self._add(ops.RopeTable(frequencies, axes, magnitude, output, growth, period))
        return output

    def rope(self, x: Buffer, table: Buffer, head_size: int) -> Buffer:
        (width, rotated), _ = self._read(x, table)
        _require(rotated <= head_size and width % head_size == 0, "the RoPE table does not match the heads")
        self._add(ops.Rope(x, table, head_size))
        return x

    def kv_cache(self, heads: int, head_size: int, bits: int, window: int = 0, *, latent: bool = False) -> KVCache:
        """Makes room for one layer's keys and values."""
        _require(_is_head_size(head_size), f"the head size must be a multiple of 16, up to {MAX_HEAD_SIZE}")
        _require(bits in (8, 16), "the KV cache must have 8 or 16 bits")
        _require(not latent or (bits, head_size % 32) == (16, 0), "a latent cache needs 16 bits and a multiple of 32")
        in_range = 0 < heads < 1 << 16 and 0 <= window < 1 << 30
        _require(in_range, "the number of KV heads or the sliding window is out of range")
        cache = KVCache(heads, head_size, bits, window, offset=self.block_bytes, latent=latent)
        if not window:
            self.block_bytes += heads * cache.head_bytes
            return cache
        ring_blocks = -(-(window + self.max_span) // BLOCK_TOKENS) + 1
        offset = self._allocate_in_slot(ring_blocks * heads * cache.head_bytes)
        return cache._replace(ring_blocks=ring_blocks, offset=offset)

    def store_kv(self, cache: KVCache, keys: Buffer, values: Buffer) -> None:
        fits = self._token_width(keys) == self._token_width(values) == cache.heads * cache.head_size
        _require(fits and (keys == values or not cache.latent), "the keys and values do not match the KV cache")
        self._add(ops.StoreKV(keys, values, cache))

    def attention(
        self,
        cache: KVCache,
        queries: Buffer,
        scale: float,
        first_position: int = 0,
        *,
        selected_only: bool = False,
        causal: bool = False,
        radius: int = 0,
        softcap: float = 0,
        position_bias: Floats | None = None,
        sinks: Floats | None = None,
        end_position: int = 0,
    ) -> Buffer:
        width = self._token_width(queries)
        masks = first_position or causal or radius or cache.window or position_bias is not None
        fits = 0 <= end_position < 1 << 30 and not (end_position and masks)
        _require(fits, "attention's end position is out of range, or is combined with an option that needs positions")
        _require(width % (cache.heads * cache.head_size) == 0, "the queries do not match the KV cache")
        heads = width // cache.head_size
        _require(0 <= radius < 1 << 30 and 0 <= softcap < 1e30, "attention's radius or soft cap is out of range")
        _require(sinks is None or sinks.shape == (heads,), "attention needs one sink for each query head")
        _require(
            position_bias is None or (position_bias.shape[:-1] == (heads,) and position_bias.shape[-1] % 2),
            "a position bias needs a row of odd length for each query head",
        )
        output = self._new(width)
        options = causal, radius, softcap, position_bias, sinks, end_position
        self._add(ops.Attention(queries, cache, scale, first_position, selected_only, output, *options))
        return output

    def convolution(self, x: Buffer, taps: Floats, activation: Activation, bias: Floats | None = None) -> Buffer:
        width = self._token_width(x)
        _require(0 < len(taps) <= MAX_TAPS, f"a convolution must have 1 to {MAX_TAPS} taps")
        _require(taps.shape[1:] == (width,) and (bias is None or len(bias) == width), _MISMATCH)
        self._add(ops.Convolution(x, taps, bias, activation, self.row_log(width), output := self._new(width)))
        return output

    def delta_state(self, key_heads: int, key_size: int, value_heads: int, value_size: int) -> DeltaState:
        """Makes room for one layer's recurrent state."""
        _require(
            _is_head_size(key_size) and _is_head_size(value_size) and value_size % 32 == 0,
            f"a delta net's key size must be a multiple of 16 and its value size of 32, up to {MAX_HEAD_SIZE}",
        )
        offset = self._allocate_in_slot(4 * value_heads * key_size * value_size)
        padded_heads = value_heads + -value_heads % 16
        log = self.row_log(key_heads * key_size + value_heads * value_size + 2 * padded_heads)
        return DeltaState(key_heads, key_size, value_heads, value_size, offset, log)

    def delta_rule(
        self,
        state: DeltaState,
        qkv: Buffer,
        decays: Buffer,
        beta: Buffer | None,
        key_head_of: Sequence[int],
        decay_rates: Floats,
        decay_biases: Floats,
        skips: Floats | None = None,
    ) -> Buffer:
        _require((beta is None) != (skips is None), "a recurrent layer needs either betas or skips")
        width = state.value_heads * state.value_size
        per_head = [self._token_width(x) for x in (decays, beta) if x is not None]
        per_head += [len(values) for values in (decay_rates, decay_biases, skips) if values is not None]
        _require(
            self._token_width(qkv) == 2 * state.key_heads * state.key_size + width
            and {*per_head, len(key_head_of)} == {state.value_heads}
            and all(0 <= head < state.key_heads for head in key_head_of),
            "a recurrent layer's inputs do not match its heads",
        )
        output = self._new(width)
        self._add(ops.DeltaRule(qkv, decays, beta, state, tuple(key_head_of), decay_rates, decay_biases, skips, output))
        return output

    def row_log(self, width: int) -> RowLog:
        """Makes room for the rows of the last few positions."""
        return RowLog(width, self._allocate_in_slot(4 * LOGGED_TOKENS * width))

    def previous_rows(self, log: RowLog, x: Buffer | None) -> Buffer:
        _require(x is None or self._token_width(x) == log.width, _MISMATCH)
        self._add(ops.PreviousRows(x, log, output := self._new(log.width)))
        return output

    def log_rows(self, log: RowLog, x: Buffer) -> None:
        _require(self._token_width(x) == log.width, _MISMATCH)
        self._add(ops.LogRows(x, log))

    def _add(self, operation: ops.Operation) -> None:
        self.sections[-1].append(operation)

    def _new(self, width: int, gathered: bool = False) -> Buffer:
        """Makes a buffer for the operation that is added next."""
        _require(0 < width < 1 << 30, "a buffer's width is out of range")
        now = len(self.sections[-1])
        self.buffers.append(BufferInfo(width, gathered, len(self.sections) - 1, now, now, self._memory_group))
        return len(self.buffers) - 1

    def _read(self, *buffers: Buffer) -> tuple[list[int], bool]:
        """Keeps the buffers alive for the next operation. Returns their widths, and whether they are gathered."""
        infos = [self.buffers[x] for x in buffers]
        for info in infos:
            _require(info.section == len(self.sections) - 1, "the buffer belongs to another section")
            _require(info.gathered == infos[0].gathered, _MISMATCH)
            info.last_use = max(info.last_use, len(self.sections[-1]))
        return [info.width for info in infos], infos[0].gathered

    def _token_width(self, x: Buffer) -> int:
        """Reads a buffer that must have a row for each token."""
        (width,), gathered = self._read(x)
        _require(not gathered, "this operation must come before gather_rows")
        return width

    def _allocate_in_slot(self, size: int) -> int:
        offset = self.slot_bytes
        self.slot_bytes += size + -size % 64
        return offset


def assign_memory(buffers: list[BufferInfo]) -> list[int]:
    """Returns the number of each buffer's allocation, which it takes over from a buffer whose last use has passed.

    The two must have one width, so that the padding of their rows stays zero.
    """
    owners: list[BufferInfo] = []  # each allocation's latest buffer
    by_shape: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
    allocations = []
    for buffer in buffers:
        alike = by_shape[buffer.memory_group, buffer.width, buffer.gathered]
        begins = buffer.section, buffer.first_use
        free = (index for index in alike if (owners[index].section, owners[index].last_use) < begins)
        index = next(free, len(owners))
        if index == len(owners):
            alike.append(index)
            owners.append(buffer)
        owners[index] = buffer
        allocations.append(index)
    return allocations


def _is_head_size(size: int) -> bool:
    return 0 < size <= MAX_HEAD_SIZE and size % 16 == 0


def _check_matrix(matrix: Matrix, rows: int, columns: int) -> None:
    _require((matrix.rows, matrix.columns) == (rows, columns), "a matrix does not match its input or output")
    _require(matrix.bias is None or len(matrix.bias) == rows, "a bias does not match its matrix")
