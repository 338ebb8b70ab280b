"""Evaluates a graph as docs/numerics.md defines it, for one whole sequence at once, and so with no cache or log."""

import numpy as np

from stoker.graph import operations as ops
from tests.kernels.reference.arithmetic import F, activate, chain, cos_sin, exp, fma, log, sum_of_products
from tests.kernels.reference.attention import attend
from tests.kernels.reference.matmul import dequantize, multiply


def evaluate(graph, weights, tokens, selected=(), input_embeds=(), positions=None, terms=None):
    """Returns the rows of each buffer of the first section. `terms` are those of the sequence's adapter."""
    rows, stored = {}, {}
    count = len(tokens)
    for op in graph.sections[0]:
        match op:
            case ops.Embed():
                rows[op.output] = dequantize(op.table, weights)[list(tokens)]
            case ops.Zeros():
                rows[op.output] = np.zeros((count, graph.buffers[op.output].width), F)
            case ops.InputEmbeds():
                for first, given, _ in input_embeds:
                    rows[op.x][first : first + len(given)] = given
            case ops.GatherRows():
                rows[op.output] = rows[op.x][list(selected)]
            case ops.Concat():
                rows[op.output] = np.hstack([rows[x][:, first : first + width] for x, first, width in op.parts])
            case ops.RmsNorm():
                groups = _split(rows[op.x], len(op.weight))
                rows[op.output] = (groups * _inverse_rms(groups, op.epsilon) * op.weight).reshape(rows[op.x].shape)
            case ops.LayerNorm():
                centred = rows[op.x] - sum_of_products(rows[op.x])[:, None] / F(len(op.weight))
                rows[op.output] = fma(centred * _inverse_rms(centred, op.epsilon), op.weight, op.bias)
            case ops.Clamp(x, low, high, output):
                raised = np.where(F(low) > rows[x], F(low), rows[x])
                rows[output] = np.where(F(high) < raised, F(high), raised)
            case ops.Pointwise():
                y = activate(rows[op.x] * F(op.pre_scale), op.activation) * F(op.post_scale)
                y = y if op.times is None else y * rows[op.times]
                rows[op.output] = y if op.plus is None else y + rows[op.plus]
            case ops.Linear():
                for matrix, output in zip(op.matrices, op.outputs, strict=True):
                    rows[output] = activate(multiply(rows[op.x], matrix, weights, terms), op.activation)
            case ops.GatedLinear():
                rows[op.output] = _gated(rows[op.x], op, op.activation, weights, terms)
            case ops.AddLinear():
                rows[op.residual] = rows[op.residual] + multiply(rows[op.x], op.matrix, weights, terms)
            case ops.HeadLinear():
                heads = zip(np.hsplit(rows[op.x], len(op.matrices)), op.matrices, strict=True)
                rows[op.output] = np.hstack([multiply(x[:, : one.columns], one, weights) for x, one in heads])
            case ops.Route():
                rows[op.chosen], rows[op.weights] = _route(op, rows[op.scores], graph.buffers[op.chosen].width)
            case ops.Experts():
                mlps = [multiply(_gated(rows[op.x], e, op.activation, weights), e.down, weights) for e in op.experts]
                outputs = np.stack(mlps)[rows[op.chosen].T.astype(int), np.arange(len(rows[op.x]))]
                rows[op.output] = chain(rows[op.weights].T[..., None], outputs)
            case ops.RopeTable():
                where = np.arange(count)[:, None] if positions is None else positions[:, op.axes]
                growth = 1 + F(op.growth) * log(1 + (where // op.period).astype(F)) if op.growth else F(1)
                parts = cos_sin(where.astype(F) * op.frequencies)
                rows[op.output] = np.hstack([part * (F(op.magnitude) * growth) for part in parts])
            case ops.Rope():
                rows[op.x] = _rope(_split(rows[op.x], op.head_size), rows[op.table]).reshape(count, -1)
            case ops.StoreKV():
                stored[op.cache] = rows[op.keys].copy(), rows[op.values].copy()
            case ops.Attention():
                heads = (_split(x, op.cache.head_size).swapaxes(0, 1) for x in (rows[op.queries], *stored[op.cache]))
                spans = () if op.causal else input_embeds
                visible = visible_keys(count, op.cache.window, op.first_position, spans, op.radius)
                if op.end_position:
                    visible[:] = np.arange(count) < op.end_position
                attended = attend(*heads, op.cache.bits, op.scale, visible, op.softcap, op.position_bias, op.sinks)
                rows[op.output] = attended.swapaxes(0, 1).reshape(count, -1)
            case ops.Convolution():
                inputs = np.pad(rows[op.x], [(len(op.taps) - 1, 0), (0, 0)])
                total = F(0) if op.bias is None else op.bias
                for index, tap in enumerate(op.taps):
                    total = fma(inputs[index : index + count], tap, total)
                rows[op.output] = activate(total, op.activation)
            case ops.DeltaRule(beta=None):
                rows[op.output] = _mamba(op, rows[op.qkv], rows[op.decays])
            case ops.DeltaRule():
                rows[op.output] = _delta_rule(op, rows[op.qkv], rows[op.decays], rows[op.beta])
            case ops.PreviousRows():
                rows[op.output] = np.pad(rows[op.x][:-1], [(1, 0), (0, 0)])
            case _:
                assert isinstance(op, ops.LogRows)
    return rows


def visible_keys(count, window=0, first_position=0, input_embeds=(), radius=0):
    """Returns whether each query attends to each key."""
    keys = np.arange(count)
    first = np.minimum(keys, np.maximum(first_position, keys + 1 - (window or count)))
    last = keys.copy()
    for start, given, bidirectional in input_embeds:
        if bidirectional:
            last[start : start + len(given)] = start + len(given) - 1
    return (first[:, None] <= keys) & (keys <= last[:, None]) & (np.abs(keys - keys[:, None]) <= (radius or count))


def _split(x, size):
    return x.reshape(len(x), x.shape[1] // size, size)


def _inverse_rms(x, epsilon):
    return 1 / np.sqrt(sum_of_products(x, x)[..., None] / F(x.shape[-1]) + F(epsilon))


def _gated(x, mlp, activation, weights, terms=None):
    gate, up = (multiply(x, matrix, weights, terms) for matrix in (mlp.gate, mlp.up))
    return activate(gate, activation) * (np.clip(up, -7, 7) + 1 if activation == "clamped_swiglu" else up)


def _top(values, count):
    return np.sort(np.argsort(-values, kind="stable")[:, :count])


def _route(op, scores, top_k):
    function, normalize, bias, epsilon, groups, top_groups = op.scoring
    sigmoid = function == "sigmoid"
    powers = activate(scores, "sigmoid") if sigmoid else exp(scores - scores.max(1, keepdims=True))
    values = _split(powers + (F(0) if bias is None else bias) if sigmoid else scores, scores.shape[1] // groups)
    best_groups = _top(np.sort(values)[..., -1 - sigmoid :].sum(-1), top_groups)
    allowed = (best_groups[..., None] == np.arange(groups)).any(1)
    chosen = _top(np.where(allowed[..., None], values, -np.inf).reshape(scores.shape), top_k)
    kept = np.take_along_axis(powers, chosen, 1)
    total = sum_of_products(kept if normalize else powers)[:, None]
    if sigmoid:
        total = total + F(epsilon) if normalize else F(1)
    return chosen.astype(F), kept / total * op.scales[chosen]


def _rope(heads, table):
    cosine, sine = np.split(table[:, None], 2, axis=-1)
    first, second, rest = np.split(heads, [cosine.shape[-1], table.shape[-1]], axis=-1)
    return np.concatenate([first * cosine - second * sine, second * cosine + first * sine, rest], axis=-1)


def _decays_and_time_steps(op, inputs):
    x = inputs + op.decay_biases
    small = exp(-np.abs(x))
    softplus = np.maximum(x, 0) + (log(1 + small) + (small - ((1 + small) - 1)) / (1 + small))
    return exp(np.maximum(op.decay_rates * softplus, -40)), softplus


def _mamba(op, xbc, time_steps):
    key_heads, key_size, heads, value_size, *_ = op.state
    v, k, q = np.split(xbc, [heads * value_size, heads * value_size + key_heads * key_size], axis=1)
    q, k = (_split(x, key_size)[:, op.key_head_of] for x in (q, k))
    tokens = zip(q, k, _split(v, value_size), *_decays_and_time_steps(op, time_steps), strict=True)
    state = np.zeros((key_size, heads, value_size), F)
    outputs = []
    for query, key, value, decay, step in tokens:
        state = fma(value * step[:, None], key.T[..., None], state * decay[:, None])
        outputs.append(fma(value, op.skips[:, None], chain(state, query.T[..., None])).ravel())
    return np.stack(outputs)


def _delta_rule(op, qkv, decays, betas):
    key_heads, key_size, heads, value_size, *_ = op.state
    q, k, v = np.split(qkv, [key_heads * key_size, 2 * key_heads * key_size], axis=1)
    q, k = (
        (x * (length / np.sqrt(sum_of_products(x, x)[..., None] + F(1e-6))))[:, op.key_head_of]
        for x, length in [(_split(q, key_size), 1 / np.sqrt(F(key_size))), (_split(k, key_size), F(1))]
    )
    decays, betas = _decays_and_time_steps(op, decays)[0], activate(betas, "sigmoid")

    state = np.zeros((key_size, heads, value_size), F)
    outputs = []
    for query, key, value, decay, beta in zip(q, k, _split(v, value_size), decays, betas, strict=True):
        delta = (value - chain(state, key.T[..., None]) * decay[:, None]) * beta[:, None]
        state = fma(delta, key.T[..., None], state * decay[:, None])
        outputs.append(chain(state, query.T[..., None]).ravel())
    return np.stack(outputs)
