"""Tests whole layers against NumPy references, on each instruction set of this processor."""

import numpy as np
import pytest

from stoker._kernels import BLOCK_TOKENS, MAX_DRAFT_TOKENS, Device, Program, Weights, supported_isas
from tests.kernels.backends import f32_weights, feed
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
    """Without a seed, chunks have 256 tokens. With one, sizes are random, and most chunks end in draft tokens."""
    random = np.random.default_rng(seed)
    slot = np.zeros(program.slot_bytes, np.uint8)
    outputs = []
    position = committed_len = 0
    while position < count:
        known, accepted, rejected = 256, 0, 0
        if seed:
            known = random.choice([1, 1, 3, 40, 256 - MAX_DRAFT_TOKENS])
            accepted, rejected = random.integers(0, 9, 2)
        known = min(known, count - position)
        kept = min(known + accepted, count - position)
        tokens = [*range(position, position + kept), *[0] * rejected]
        sequence = (len(tokens), position, np.zeros(0, np.int32), slot, committed_len, position + known)
        outputs.append(program.run(result, tokens, [sequence], [], np.zeros((1, 4), np.uint8))[:kept].copy())
        committed_len = position + known
        position += kept
    return np.concatenate(outputs)


def run_and_check_chunk_invariance(program, result, count):
    whole = run_in_chunks(program, result, count, None)
    for seed in (1, 2, 3):
        np.testing.assert_array_equal(run_in_chunks(program, result, count, seed), whole)
    return whole


@pytest.mark.parametrize(("window", "size", "rotated"), [(1, 16, 8), (45, 64, 8), (300, 32, 16), (256, 512, 0)])
def test_sliding_window_attention_with_partial_rope(isa, window, size, rotated):
    q, k, v = (normal(heads + seed, COUNT, heads, size) for seed, heads in enumerate((3, 1, 1)))
    frequencies = (1e4 ** -np.linspace(0, 1, rotated)).astype(np.float32)
    program = Program(Device(isa, 2))
    inputs = [feed(program, array.reshape(COUNT, -1)) for array in (q, k, v)]
    rope = program.rope_table(frequencies, 1) if rotated else None
    result = program.attend(program.kv_cache(1, size, 16, window), *inputs, rope, size**-0.5)
    output = run_and_check_chunk_invariance(program, result, COUNT).reshape(q.shape)
    np.testing.assert_allclose(output, reference(q, k, v, frequencies, 16, window), atol=2e-3)


def test_sliding_window_attention_with_8_bit_kv(isa):
    q, k, v = (normal(heads + seed, COUNT, heads, 32) for seed, heads in enumerate((4, 2, 2)))
    program = Program(Device(isa, 3))
    inputs = [feed(program, array.reshape(COUNT, -1)) for array in (q, k, v)]
    result = program.attend(program.kv_cache(2, 32, 8, 300), *inputs, None, 32**-0.5)
    output = run_and_check_chunk_invariance(program, result, COUNT).reshape(q.shape)
    np.testing.assert_allclose(output, reference(q, k, v, np.zeros(0, np.float32), 8, 300), atol=2e-3)


def test_gated_delta_net(isa):
    count = 300
    size = 16
    key_head_of = [1, 0, 1, 0]
    mixed_qkv = normal(0, count, 4 * size + 4 * 64)
    decays, beta = normal(1, count, 4), normal(2, count, 4)
    taps = normal(3, 4, mixed_qkv.shape[1])
    rates, biases = -np.exp(normal(4, 4) - 1), normal(5, 4)
    program = Program(Device(isa, 2))
    inputs = [feed(program, array) for array in (mixed_qkv, decays, beta)]
    result = program.delta_net(*inputs, size, 64, taps.ravel(), rates, biases, key_head_of)

    padded = np.pad(mixed_qkv.astype(np.float64), [(3, 0), (0, 0)])
    convolved = sum(padded[tap : tap + count] * taps[tap] for tap in range(4))
    q, k, v = np.split(convolved * sigmoid(convolved), [2 * size, 4 * size], axis=1)
    q, k = (
        x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q.reshape(count, 2, -1), k.reshape(count, 2, -1))
    )
    state = np.zeros((4, size, 64))
    expected = []
    for t in range(count):
        state *= np.exp(rates * np.log1p(np.exp(decays[t] + biases)))[:, None, None]
        error = v[t].reshape(4, 64) - np.einsum("hk,hkv->hv", k[t, key_head_of], state)
        state += np.einsum("hk,hv->hkv", k[t, key_head_of], error * sigmoid(beta[t])[:, None])
        expected.append(np.einsum("hk,hkv->hv", q[t, key_head_of], state).ravel() / np.sqrt(size))
    np.testing.assert_allclose(run_and_check_chunk_invariance(program, result, count), expected, atol=1e-5)


@pytest.mark.parametrize(("normalize", "activation"), [(True, "silu"), (False, "gelu")])
def test_mixture_of_experts(isa, normalize, activation):
    x = normal(0, 300, 64) / 300
    scales = normal(2, 5)
    scores = normal(1, 300, 5)
    scores[:, 2] += 9  # This expert gets more tokens than fit in one group.
    program = Program(Device(isa, 2))
    experts, outputs = [], []
    for index, format in enumerate(["Q8_0", "Q4_0", "Q5_1", "Q4_1", "IQ4_NL"]):
        down_format = ["F16", "BF16"][index % 2]
        packed_gate, gate = random_matrix(format, 40, 64)
        packed_up, up = random_matrix("F32", 40, 64)
        packed_down, down = random_matrix(down_format, 64, 40)
        matrices = [(packed_gate, format, 40, 64), (packed_up, "F32", 40, 64), (packed_down, down_format, 64, 40)]
        experts.append(tuple(Weights(*arguments) for arguments in matrices))
        gated = rounded_to_int8(x) @ gate.T
        outputs.append((gelu(gated) if activation == "gelu" else gated * sigmoid(gated)) * (x @ up.T) @ down.T)
    result = program.moe(feed(program, x), feed(program, scores), experts, scales, 3, normalize, activation)

    chosen = np.exp(scores) * (scores >= np.sort(scores)[:, -3:-2])
    weights = chosen / (chosen if normalize else np.exp(scores)).sum(1, keepdims=True) * scales
    expected = np.einsum("te,eth->th", weights, outputs)
    output = run_and_check_chunk_invariance(program, result, len(x))
    np.testing.assert_allclose(output, expected, atol=1e-5 * np.abs(expected).max())


def test_pointwise_concat_and_per_head_rms_norm(isa):
    x, y, gate = normal(0, 9, 48), normal(1, 9, 37), normal(2, 9, 1)
    weight = normal(3, 16)
    program = Program(Device(isa, 2))
    normed = program.rms_norm(feed(program, x), weight, 1e-6)
    joined = program.concat([(normed, 16, 30), (normed, 0, 7)])
    capped = program.pointwise(joined, 0.5, "tanh", 2, plus=feed(program, y))
    result = program.pointwise(feed(program, gate), activation="sigmoid", times=capped)
    heads = x.reshape(9, 3, 16)
    expected = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * weight).reshape(9, 48)
    expected = (2 * np.tanh(np.hstack([expected[:, 16:46], expected[:, :7]]) / 2) + y) * sigmoid(gate)
    np.testing.assert_allclose(run_in_chunks(program, result, 9, None), expected, atol=1e-5)


def test_a_row_log_carries_rows_from_step_to_step(isa):
    x = normal(0, 300, 5)
    program = Program(Device(isa, 1))
    log = program.row_log(5)
    rows = feed(program, x)
    result = program.previous_rows(log, rows)
    program.log_rows(log, rows)
    np.testing.assert_array_equal(
        run_and_check_chunk_invariance(program, result, 300), np.pad(x[:-1], [(1, 0), (0, 0)])
    )


def hybrid_decoder(device):
    """Returns a program with every kind of layer, and the buffer of its result."""

    def quantized(seed, format, rows, columns):
        packed = np.empty(rows * columns // 32 * {"Q8_0": 34, "Q5_0": 22}[format], np.uint8)
        device.encode(normal(seed, rows, columns) / 8, np.ones(columns, np.float32), format, packed)
        return Weights(packed, format, rows, columns, bias=normal(seed, rows))

    program = Program(device)
    norm = np.ones(64, np.float32)
    x = program.input_embeds(feed(program, normal(0, 50, 64)))
    rope = program.rope_table(np.float32([1, 0.1, 0.01]), 1)
    for bits, window in [(8, 0), (16, 40)]:
        matrices = [quantized(seed, "Q8_0", rows, 64) for seed, rows in enumerate((64, 32, 32))]
        q, k, v = program.linear(program.rms_norm(x, norm, 1e-6), matrices)
        cache = program.kv_cache(2, 16, bits, window)
        program.attend(cache, None, k, v, rope, 1)
        program.add_linear(x, program.attend(cache, q, None, None, rope, 0.25, 1), quantized(3, "Q5_0", 64, 64))

    matrices = [quantized(4, "Q8_0", 96, 64), f32_weights(normal(5, 2, 64)), f32_weights(normal(6, 2, 64))]
    inputs = program.linear(program.rms_norm(x, norm, 1e-6), matrices)
    recurrent = program.delta_net(*inputs, 16, 32, normal(7, 4 * 96), np.float32([-1, -2]), normal(8, 2), [0, 0])
    gated = program.gated(recurrent, quantized(9, "Q8_0", 32, 64), quantized(10, "Q5_0", 32, 64), "gelu")
    program.add_linear(x, gated, quantized(11, "Q8_0", 64, 32))

    x = program.gather_rows(x)
    (scores,) = program.linear(x, [f32_weights(normal(12, 4, 64))])
    shapes = [(24, 64), (24, 64), (64, 24)]
    experts = [tuple(f32_weights(normal(seed, *shape)) for shape in shapes) for seed in range(4)]
    return program, program.moe(x, scores, experts, np.ones(4, np.float32), 2, True, "silu")


def test_a_hybrid_decoder_is_batch_invariant(isa):
    # Each sequence has a prefill, a second chunk and a decoding step. The first has more than one segment of keys.
    chunks = [(256, 30, 1), (7, 1, 1), (33, 70, 1)]
    blocks_per_sequence = 288 // BLOCK_TOKENS

    def last_rows(members, threads):
        program, result = hybrid_decoder(Device(isa, threads))
        pool = np.zeros((len(chunks) * blocks_per_sequence, program.block_bytes), np.uint8)
        slots = {member: np.zeros(program.slot_bytes, np.uint8) for member in members}
        outputs = []
        for step in range(3):
            tokens, sequences, selected, input_embeds = [], [], [], []
            for member in members:
                start = sum(chunks[member][:step])
                end = start + chunks[member][step]
                if step == 0:
                    input_embeds.append((len(tokens) + 2, normal(member, 4, 64), True))
                tokens += [(member + position) % 50 for position in range(start, end)]
                selected.append(len(tokens) - 1)
                block_table = np.arange(member, len(pool), len(chunks), np.int32)
                sequences.append((end - start, start, block_table, slots[member], start, end))
            outputs.append(program.run(result, tokens, sequences, selected, pool, input_embeds).copy())
        return np.stack(outputs, axis=1)

    batched = last_rows([0, 1, 2], threads=4)
    assert np.isfinite(batched).all()
    np.testing.assert_array_equal(batched, np.concatenate([last_rows([member], threads=1) for member in range(3)]))
