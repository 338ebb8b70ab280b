"""The attention of docs/numerics.md. Arrays are [head][token][dimension]."""

import numpy as np

from tests.kernels.reference.arithmetic import EXP2_COARSE, F, activate, chain, exp2, fma, quantize, sum_of_products

BLOCK, SEGMENT = 32, 256
LOG2_E = F(1.44269504)


def to_f16(x):
    return x.clip(-65504, 65504).astype(np.float16).astype(F)


def hadamard(x):
    size = x.shape[-1]
    distance = 1
    while size % (2 * distance) == 0:
        first, second = np.moveaxis(x.reshape(*x.shape[:-1], -1, 2, distance), -2, 0)
        x = np.stack([first + second, first - second], axis=-2).reshape(x.shape)
        distance *= 2
    return x


def _adjusted(scores, softcap, bias):
    if cap := F(softcap) * LOG2_E:
        scores = activate(scores * (1 / cap), "tanh") * cap
    return scores if bias is None else fma(bias, LOG2_E, scores)


def _segment_f16(q, k, v, scale, visible, *adjustments):
    scores = chain(np.moveaxis(q * scale, -1, 0)[..., None], np.moveaxis(to_f16(k), -1, 0)[:, :, None])
    scores = _adjusted(scores, *adjustments)
    largest = np.where(visible, scores, -np.inf).max(-1, keepdims=True)
    weights = np.where(visible, exp2(np.where(visible, scores - largest, 0)), 0)
    sums = chain(np.moveaxis(weights, -1, 0)[..., None], np.moveaxis(to_f16(v), 1, 0)[:, :, None])
    return largest, sum_of_products(weights)[..., None], sums


def _quantize_weights(weights):
    pairs = np.add.reduceat(weights, range(0, weights.shape[-1], 2), axis=-1)
    scale = np.maximum(pairs.max(-1, keepdims=True), F(1e-32)) * (F(1) / F(255))
    return np.rint(weights * (1 / scale)), scale


def _segment_int8(q, k, v, scale, visible, *adjustments):
    size, block_of = q.shape[-1], np.arange(k.shape[1]) // BLOCK
    first_keys = to_f16(k[:, ::BLOCK])
    q_codes, q_scales = quantize(hadamard(q), 1e-10)
    first = first_keys[:, block_of]
    factors = (sum_of_products(k, first) / np.maximum(sum_of_products(first, first), F(1e-10)))[..., None]
    k_codes, k_scales = quantize(hadamard(k - first * factors), 1e-10)
    v_codes, v_scales = quantize(hadamard(v), 1e-10)
    offsets = sum_of_products(q[:, :, None], first_keys[:, None]) * scale
    # The products with @ are sums of integers below 2^24, so they are exact in any order.
    dots = q_codes @ k_codes.mT
    scores = fma(dots * k_scales.mT, q_scales * (scale / F(size & -size)), factors.mT * offsets[..., block_of])
    scores = _adjusted(scores, *adjustments)
    largest = np.where(visible, scores, -np.inf).max(-1, keepdims=True)
    weights = np.where(visible, exp2(np.where(visible, scores - largest, 0), EXP2_COARSE), 0)
    sums = F(0)
    for block in (slice(start, start + BLOCK) for start in range(0, k.shape[1], BLOCK)):
        codes, scales = _quantize_weights(weights[..., block] * v_scales.mT[..., block])
        sums = fma(codes @ v_codes[:, block], scales, sums)
    return largest, sum_of_products(weights)[..., None], sums


def bias_of_each_pair(position_bias, count):
    limit = position_bias.shape[1] // 2
    return position_bias[:, limit + (np.arange(count) - np.arange(count)[:, None]).clip(-limit, limit)]


def attend(q, k, v, bits, scale, visible, softcap=0, position_bias=None, sinks=None):
    """`visible` says whether each query attends to each key."""
    biases = None if position_bias is None else bias_of_each_pair(position_bias, k.shape[1])
    k, v = (np.repeat(x, len(q) // len(x), axis=0) for x in (k, v))
    largest, total, output = np.zeros_like(q[..., :1]), np.zeros_like(q[..., :1]), np.zeros_like(q)
    for start in range(0, k.shape[1], SEGMENT):
        keys = slice(start, start + SEGMENT)
        rows = visible[:, keys].any(axis=1)
        if not rows.any():
            continue
        segment = _segment_int8 if bits == 8 else _segment_f16
        bias = None if biases is None else biases[:, rows, keys]
        new_largest, new_total, sums = segment(
            q[:, rows], k[:, keys], v[:, keys], F(scale) * LOG2_E, visible[rows, keys], softcap, bias
        )
        is_first = ~visible[rows, :start].any(axis=1, keepdims=True)
        top = np.maximum(largest[:, rows], new_largest)
        old, new = exp2(largest[:, rows] - top), exp2(new_largest - top)
        largest[:, rows] = np.where(is_first, new_largest, top)
        total[:, rows] = np.where(is_first, new_total, total[:, rows] * old + new_total * new)
        output[:, rows] = np.where(is_first, sums, fma(output[:, rows], old, sums * new))
    if sinks is None:
        output *= 1 / total
    else:
        score = sinks[:, None, None] * LOG2_E
        top = np.maximum(largest, score)
        kept = exp2(largest - top)
        output *= kept / (total * kept + exp2(score - top))
    return hadamard(output) / F(q.shape[-1] & -q.shape[-1]) if bits == 8 else output
