"""Windows, the delta rule and experts against slow references, on this processor's instruction sets."""

import numpy as np
import pytest

from stoker._kernels import MAX_DRAFT_TOKENS, Device, Program, Weights, supported_isas
from tests.kernels.backends import feed
from tests.kernels.test_attention import reference
from tests.kernels.test_matmul import random_matrix, rounded_to_int8

pytestmark = pytest.mark.parametrize("isa", supported_isas())
COUNT = 700


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def run_in_chunks(program, result, count, seed):
    """With a seed: random chunks, many of which end in a draft whose wrong tokens are taken back."""
    random, slot = np.random.default_rng(seed), np.zeros(program.slot_bytes, np.uint8)
    outputs, position, settled = [], 0, 0
    while position < count:
        sure, right, wrong = (
            (random.choice([1, 1, 3, 40, 256 - MAX_DRAFT_TOKENS]), *random.integers(0, 9, 2)) if seed else (256, 0, 0)
        )
        sure = min(sure, count - position)
        kept = min(sure + right, count - position)
        tokens = [*range(position, position + kept), *[0] * wrong]
        sequence = (len(tokens), position, np.zeros(0, np.int32), slot, settled, position + sure)
        outputs.append(program.run(result, tokens, [sequence], [], np.zeros((1, 4), np.uint8))[:kept].copy())
        position, settled = position + kept, position + sure
    return np.concatenate(outputs)


def same_bits_in_any_chunks(program, result, count):
    whole = run_in_chunks(program, result, count, None)
    for seed in (1, 2, 3):
        np.testing.assert_array_equal(run_in_chunks(program, result, count, seed), whole)
    return whole


@pytest.mark.parametrize(("window", "size", "rotated"), [(1, 16, 8), (45, 64, 8), (300, 32, 16), (256, 512, 0)])
def test_a_window_with_partial_rotation(isa, window, size, rotated):
    q, k, v = (normal(heads + seed, COUNT, heads, size) for seed, heads in enumerate((3, 1, 1)))
    frequencies = (1e4 ** -np.linspace(0, 1, rotated)).astype(np.float32)
    program = Program(Device(isa, 2))
    inputs = [feed(program, array.reshape(COUNT, -1)) for array in (q, k, v)]
    rotation = program.rope_table(frequencies, 1) if rotated else None
    result = program.attend(program.kv_cache(1, size, 16, window), *inputs, rotation, size**-0.5)
    output = same_bits_in_any_chunks(program, result, COUNT).reshape(q.shape)
    np.testing.assert_allclose(output, reference(q, k, v, frequencies, 16, window), atol=2e-3)


def test_the_delta_rule(isa):
    count, size, key_head_of = 300, 16, [1, 0, 1, 0]
    mixed, decays, strengths = normal(0, count, 4 * size + 4 * 64), normal(1, count, 4), normal(2, count, 4)
    taps, rates, biases = normal(3, 4, mixed.shape[1]), -np.exp(normal(4, 4) - 1), normal(5, 4)
    program = Program(Device(isa, 2))
    inputs = [feed(program, array) for array in (mixed, decays, strengths)]
    result = program.delta_net(*inputs, size, 64, taps.ravel(), rates, biases, key_head_of)

    padded = np.pad(mixed.astype(np.float64), [(3, 0), (0, 0)])
    convolved = sum(padded[tap : tap + count] * taps[tap] for tap in range(4))
    q, k, v = np.split(convolved * sigmoid(convolved), [2 * size, 4 * size], axis=1)
    q, k = (
        x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q.reshape(count, 2, -1), k.reshape(count, 2, -1))
    )
    state, expected = np.zeros((4, size, 64)), []
    for t in range(count):
        state *= np.exp(rates * np.log1p(np.exp(decays[t] + biases)))[:, None, None]
        error = v[t].reshape(4, 64) - np.einsum("hk,hkv->hv", k[t, key_head_of], state)
        state += np.einsum("hk,hv->hkv", k[t, key_head_of], error * sigmoid(strengths[t])[:, None])
        expected.append(np.einsum("hk,hkv->hv", q[t, key_head_of], state).ravel() / np.sqrt(size))
    np.testing.assert_allclose(same_bits_in_any_chunks(program, result, count), expected, atol=1e-5)


@pytest.mark.parametrize(("normalize", "activation"), [(True, "silu"), (False, "gelu")])
def test_experts(isa, normalize, activation):
    x, scores, scales = normal(0, 300, 64) / 300, normal(1, 300, 5), normal(2, 5)
    scores[:, 2] += 9  # more tokens than fit one group
    program, experts, outputs = Program(Device(isa, 2)), [], []
    for index, format in enumerate(["Q8_0", "Q4_0", "Q5_1", "Q4_1", "IQ4_NL"]):
        (gate, gates), (up, ups) = random_matrix(format, 40, 64), random_matrix("F32", 40, 64)
        down, downs = random_matrix(["F16", "BF16"][index % 2], 64, 40)
        formats = [(gate, format, 40, 64), (up, "F32", 40, 64), (down, ["F16", "BF16"][index % 2], 64, 40)]
        experts.append(tuple(Weights(*arguments) for arguments in formats))
        gated = rounded_to_int8(x) @ gates.T
        outputs.append((gelu(gated) if activation == "gelu" else gated * sigmoid(gated)) * (x @ ups.T) @ downs.T)
    result = program.moe(feed(program, x), feed(program, scores), experts, scales, 3, normalize, activation)

    chosen = np.exp(scores) * (scores >= np.sort(scores)[:, -3:-2])
    weights = chosen / (chosen if normalize else np.exp(scores)).sum(1, keepdims=True) * scales
    expected = np.einsum("te,eth->th", weights, outputs)
    output = same_bits_in_any_chunks(program, result, len(x))
    np.testing.assert_allclose(output, expected, atol=1e-5 * np.abs(expected).max())


def test_pointwise_joins_and_norms_by_head(isa):
    x, y, gate, weight = normal(0, 9, 48), normal(1, 9, 37), normal(2, 9, 1), normal(3, 16)
    program = Program(Device(isa, 2))
    normed = program.rms_norm(feed(program, x), weight, 1e-6)
    joined = program.concat([(normed, 16, 30), (normed, 0, 7)])
    capped = program.pointwise(joined, 0.5, "tanh", 2, plus=feed(program, y))
    result = program.pointwise(feed(program, gate), activation="sigmoid", times=capped)
    heads = x.reshape(9, 3, 16)
    expected = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * weight).reshape(9, 48)
    expected = (2 * np.tanh(np.hstack([expected[:, 16:46], expected[:, :7]]) / 2) + y) * sigmoid(gate)
    np.testing.assert_allclose(run_in_chunks(program, result, 9, None), expected, atol=1e-5)


def test_a_log_carries_rows_from_step_to_step(isa):
    x, program = normal(0, 300, 5), Program(Device(isa, 1))
    log, rows = program.row_log(5), feed(program, x)
    result = program.previous_rows(log, rows)
    program.log_rows(log, rows)
    np.testing.assert_array_equal(same_bits_in_any_chunks(program, result, 300), np.pad(x[:-1], [(1, 0), (0, 0)]))
