"""Translates a graph's operations into kernel launches."""

import itertools
import struct
from collections.abc import Sequence

from stoker._kernels import SEGMENT_KEYS
from stoker.errors import DeviceError
from stoker.graph import operations as ops
from stoker.graph.operations import KVCache, RowLog
from stoker.runtimes.native.cuda.compiler import EXPERTS, ROWWISE, attention_module, delta_rule_module, matmul_module
from stoker.runtimes.native.cuda.launches import ACTIVATIONS, LaunchList, Rows
from stoker.runtimes.native.cuda.matmuls import NOT_QUANTIZED, QUANT_GROUP, Matmuls

MAX_PARTIALS_BYTES = 64 << 20  # Attention gives each segment a thread block only if their results fit in this.


def translate(operations: Sequence[ops.Operation], launches: LaunchList) -> None:
    matmuls = Matmuls(launches)
    add, rows, step, constant = launches.add, launches.rows, launches.step, launches.memory.constant
    for op, following in itertools.zip_longest(operations, operations[1:]):
        match op:
            case ops.Embed(table, output):
                matrix = launches.memory.matrix_table([table], table.format)
                add(matmul_module(table.format), "embed", rows(output), step, matrix, rows(output))
            case ops.Zeros(output):
                add(ROWWISE, "zeros", rows(output), rows(output))
            case ops.InputEmbeds(x):
                add(ROWWISE, "input_embeds", rows(x), step, rows(x))
            case ops.GatherRows(x, output):
                add(ROWWISE, "gather_rows", rows(output), step, rows(x), rows(output))
            case ops.Concat(parts, output):
                to = 0
                for x, first, count in parts:
                    add(ROWWISE, "copy_columns", (rows(x).capacity, count), rows(x), first, count, rows(output), to)
                    to += count
            case ops.RmsNorm(x, weight, epsilon, output):
                operands = rows(x), constant(weight), float(epsilon), rows(output)
                if (heads := rows(x).width // len(weight)) > 1:
                    add(ROWWISE, "rms_norm_heads", (rows(x).capacity, heads), *operands, len(weight))
                else:
                    add(
                        ROWWISE,
                        "rms_norm",
                        (rows(x).capacity, 1),
                        *operands,
                        matmuls.fuse_quantization(following, output),
                    )
            case ops.LayerNorm(x, weight, bias, epsilon, output):
                settings = constant(weight), constant(bias), float(epsilon)
                add(ROWWISE, "layer_norm", (rows(x).capacity, 1), rows(x), *settings, rows(output))
            case ops.Pointwise(x, pre_scale, activation, post_scale, times, plus, output):
                function = float(pre_scale), ACTIVATIONS[activation], float(post_scale)
                add(ROWWISE, "pointwise", rows(output), rows(x), *function, rows(times), rows(plus), rows(output))
            case ops.Clamp(x, low, high, output):
                add(ROWWISE, "clamp_values", rows(output), rows(x), float(low), float(high), rows(output))
            case ops.Linear() | ops.GatedLinear() | ops.AddLinear():
                matmuls.add_linear(op, following)
            case ops.Route(scores, scales, (name, normalize, bias, *numbers), chosen, weights):
                scoring = struct.pack("<Q2if2i4x", constant(bias), name == "sigmoid", normalize, *numbers)
                outputs = rows(chosen), rows(weights)
                add(EXPERTS, "route", (rows(scores).capacity, 1), rows(scores), constant(scales), scoring, *outputs)
            case ops.Experts():
                matmuls.add_experts(op)
            case ops.RopeTable(frequencies, axes, magnitude, output, growth, period):
                angles = constant(frequencies), constant(axes, "int32")
                add(
                    ROWWISE,
                    "rope_table",
                    rows(output),
                    step,
                    *angles,
                    float(magnitude),
                    float(growth),
                    period,
                    rows(output),
                )
            case ops.Rope(x, table, head_size):
                add(ROWWISE, "rope", (rows(x).capacity, rows(x).width // head_size), rows(x), rows(table), head_size)
            case ops.StoreKV(keys, values, cache):
                module, items = attention_module(cache.head_size, cache.bits), (launches.size.tokens, 2 * cache.heads)
                add(module, "store_kv", items, step, rows(keys), rows(values), _pack_cache(cache))
            case ops.Attention(cache=cache, output=output):
                if op.end_position:
                    raise DeviceError("the CUDA backend has no cross-attention")
                has_whole_groups = cache.head_size % QUANT_GROUP == 0
                _add_attention(
                    op, launches, matmuls.fuse_quantization(following, output) if has_whole_groups else NOT_QUANTIZED
                )
            case ops.Convolution(x, taps, bias, activation, log, output):
                kernel = constant(taps), len(taps), constant(bias), ACTIVATIONS[activation]
                add(ROWWISE, "convolution", rows(x), step, rows(x), *kernel, _pack_log(log), rows(output))
                _log_rows(rows(x), log, launches)
            case ops.DeltaRule():
                _add_delta_rule(op, launches)
            case ops.PreviousRows(source, log, output):
                add(ROWWISE, "previous_rows", rows(output), step, rows(source), _pack_log(log), rows(output))
            case ops.LogRows(x, log):
                _log_rows(rows(x), log, launches)
            case _:
                raise DeviceError(f"the CUDA backend has no operation {type(op).__name__}")


def _add_attention(op: ops.Attention, launches: LaunchList, quantized: bytes) -> None:
    queries, cache, size = launches.rows(op.queries), op.cache, launches.size
    module = attention_module(cache.head_size, cache.bits, adjusts_scores=op.adjusts_scores)
    heads = queries.width // cache.head_size
    segments = min(size.segments, (cache.window + size.tokens) // SEGMENT_KEYS + 2) if cache.window else size.segments
    segment_bytes = size.tokens * heads * 4 * (cache.head_size + 4)
    if segments * segment_bytes > MAX_PARTIALS_BYTES:
        segments = 0
    partials = launches.reserve("partials", max(segments, 1) * segment_bytes)
    rest = struct.pack("<Qf3i", partials, op.scale, op.first_position, segments, op.radius)
    tables = map(launches.memory.constant, (op.sinks, op.position_bias))
    rest += struct.pack("<2Qif?7x", *tables, op.bias_distance, op.softcap, op.causal)
    operands = launches.step, queries.packed() + _pack_cache(cache) + rest
    tile_queries = launches.memory.device.kernel(module, "attend").x
    tiles = size.tokens * (heads // cache.heads) // tile_queries + size.sequences
    launches.add(module, "attend", (tiles * tile_queries, cache.heads, max(segments, 1)), *operands, tiles)
    launches.add(module, "finish_attention", (size.tokens, heads), *operands, launches.rows(op.output), quantized)


def _add_delta_rule(op: ops.DeltaRule, launches: LaunchList) -> None:
    rows, constant, state = launches.rows, launches.memory.constant, op.state
    module, qkv, output = delta_rule_module(state.key_size), rows(op.qkv), rows(op.output)
    queries = launches.scratch_rows("queries", qkv, state.key_heads * state.key_size)
    to_log = launches.scratch_rows("to_log", qkv, state.log.width)
    inputs = queries.packed() + to_log.packed() + struct.pack("<2i", state.value_heads, state.value_size)
    decay = constant(op.decay_rates), constant(op.decay_biases)
    parts = 2 * state.key_heads + state.value_heads + 1
    if op.skips is None:
        gates = rows(op.decays), rows(op.beta)
        launches.add(module, "prepare_delta_rule", (qkv.capacity, parts), qkv, *gates, *decay, inputs)
    else:
        launches.add(module, "prepare_mamba", (qkv.capacity, parts), qkv, rows(op.decays), *decay, inputs)
    layout = constant(op.skips), constant(op.key_head_of, "int32"), state.offset, _pack_log(state.log)
    launches.add(module, "delta_rule", (launches.size.sequences, output.width), launches.step, inputs, *layout, output)
    _log_rows(to_log, state.log, launches, only_drafts=True)


def _log_rows(x: Rows, log: RowLog, launches: LaunchList, *, only_drafts: bool = False) -> None:
    launches.add(ROWWISE, "log_rows", x, launches.step, x, _pack_log(log), only_drafts)


def _pack_cache(cache: KVCache) -> bytes:
    if cache.latent:
        raise DeviceError("the CUDA backend has no latent attention")
    return struct.pack("<2Q3i4x", cache.offset, cache.head_bytes, cache.heads, cache.window, cache.ring_blocks)


def _pack_log(log: RowLog) -> bytes:
    return struct.pack("<2Q", log.offset, log.width)
