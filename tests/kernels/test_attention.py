"""Attention has the reference's bits, and the reference is near exact attention."""

import itertools

import numpy as np
import pytest

from stoker._kernels import BLOCK_TOKENS
from stoker.errors import DeviceError
from stoker.runtimes.native.backend import Step, StepSequence
from tests.devices import DEVICE, TARGETS
from tests.kernels.graphs import SmallGraph, assert_same_bits, in_chunks, normal
from tests.kernels.reference.attention import attend, bias_of_each_pair
from tests.kernels.reference.graph import evaluate, visible_keys


def rope_frequencies(pairs, theta=1e4):
    return (theta ** -np.linspace(0, 1, pairs, endpoint=False)).astype(np.float32)


def rotated(x, frequencies):
    angles = (np.arange(len(x), dtype=np.float32)[:, None] * frequencies).astype(np.float64)[:, None]
    first, second, rest = np.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
    cosine, sine = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cosine - second * sine, second * cosine + first * sine, rest], axis=-1)


def exact_attention(q, k, v, frequencies, visible, softcap=0, position_bias=None, sinks=None):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1).swapaxes(0, 1) for x in (rotated(k, frequencies), v))
    scores = rotated(q, frequencies).swapaxes(0, 1) @ k.mT / np.sqrt(q.shape[-1])
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    scores = np.where(
        visible, scores + (0 if position_bias is None else bias_of_each_pair(position_bias, len(q))), -np.inf
    )
    largest = scores.max(-1, keepdims=True)
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - largest))
    return (weights / total @ v).swapaxes(0, 1).reshape(len(q), -1)


def attention_graph(q, k, v, frequencies, bits, window=0, first_position=0, **options):
    graph = SmallGraph()
    size = q.shape[-1]
    graph.input_embeds(graph.zeros(1))
    queries, keys, values = map(graph.feed, (q, k, v))
    if len(frequencies):
        table = graph.rope_table(frequencies)
        queries, keys = (graph.rope(x, table, size) for x in (queries, keys))
    cache = graph.kv_cache(k.shape[1], size, bits, window)
    graph.store_kv(cache, keys, values)
    return graph, graph.attention(cache, queries, size**-0.5, first_position, **options)


def random_heads(count, heads, kv_heads, size):
    return [normal(seed, count, n, size) for seed, n in enumerate((heads, kv_heads, kv_heads), size)]


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


ERRORS = {16: 1e-3, 8: 2.5e-2}


@pytest.mark.parametrize("bits", ERRORS)
@pytest.mark.parametrize(
    ("count", "heads", "kv_heads", "size", "pairs", "window", "first_position"),
    [
        (530, 2, 1, 64, 32, 0, 0),
        (270, 2, 2, 80, 40, 0, 1),
        (70, 14, 1, 16, 8, 0, 0),
        (600, 1, 1, 16, 8, 1, 0),
        (600, 1, 1, 32, 8, 45, 0),
        (700, 1, 1, 32, 16, 300, 0),
        (40, 1, 1, 512, 0, 16, 0),
    ],
)
def test_causal_attention(count, heads, kv_heads, size, pairs, window, first_position, bits):
    q, k, v = random_heads(count, heads, kv_heads, size)
    q[::40] *= 30  # Some softmaxes are nearly one-hot.
    frequencies = rope_frequencies(pairs)
    graph, output = attention_graph(q, k, v, frequencies, bits, window, first_position)
    exact = exact_attention(q, k, v, frequencies, visible_keys(count, window, first_position))
    found = graph.check(output, count)
    assert relative_error(found, exact) < 3 * ERRORS[bits]
    assert np.median(np.abs(found - exact)) < ERRORS[bits] * np.median(np.abs(exact))


@pytest.mark.parametrize("bits", ERRORS)
def test_bidirectional_attention(bits):
    ranges = [(3, 37), (40, 2), (253, 6), (270, 260)]
    embeds = [(first, np.zeros((count, 1), np.float32), True) for first, count in ranges]
    q, k, v = random_heads(540, 3, 1, 16)
    graph, output = attention_graph(q, k, v, rope_frequencies(8), bits)
    found = graph.check(output, 540, in_chunks(540), in_chunks(3, 37, 212, 7, 1, 270, 10), input_embeds=embeds)
    exact = exact_attention(q, k, v, rope_frequencies(8), visible_keys(540, input_embeds=embeds))
    assert relative_error(found, exact) < ERRORS[bits]


@pytest.mark.parametrize("bits", ERRORS)
def test_cross_attention(bits):
    """Queries both before and after the end position see all keys up to it."""
    q, k, v = random_heads(330, 2, 2, 16)
    graph, output = attention_graph(q, k, v, [], bits, end_position=270)
    if DEVICE != "cpu":
        with pytest.raises(DeviceError, match="no cross-attention"):
            graph.run(output, in_chunks(330))
        return
    found = graph.check(output, 330, in_chunks(330), in_chunks(270, 1, 1, 20, 38))
    assert relative_error(found, exact_attention(q, k, v, np.zeros(0), np.arange(330) < 270)) < ERRORS[bits]
    with pytest.raises(ValueError, match="block table is too short"):
        graph.run(output, in_chunks(100))


SINKS = np.float32([0.5, 6, -100, 100])
OPTIONS = {
    "sinks": {"sinks": SINKS},
    "soft cap": {"softcap": 2.5},
    "radius": {"radius": 20},
    "position bias": {"position_bias": normal(0, 4, 2 * 21 + 1)},
    "all": {"sinks": SINKS, "softcap": 50, "radius": 270, "position_bias": normal(0, 4, 7)},
}


@pytest.mark.parametrize("bits", ERRORS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_attention_options(options, bits):
    embeds = [(first, np.zeros((count, 1), np.float32), True) for first, count in [(0, 3), (200, 80), (282, 2)]]
    q, k, v = random_heads(290, 4, 2, 16)
    q[::9] *= 3
    graph, output = attention_graph(q, k, v, [], bits, **options)
    found = graph.check(output, 290, in_chunks(290), in_chunks(3, 1, 196, 80, 1, 1, 2, 1, 5), input_embeds=embeds)
    visible = visible_keys(290, input_embeds=embeds, radius=options.get("radius", 0))
    scoring = {name: value for name, value in options.items() if name != "radius"}
    assert relative_error(found, exact_attention(q, k, v, np.zeros(0), visible, **scoring)) < ERRORS[bits]


def test_causal_attention_ignores_bidirectional_embeddings():
    heads = random_heads(40, 1, 1, 16)
    (graph, output), (plain, plain_output) = (attention_graph(*heads, [], 8, causal=flag) for flag in (True, False))
    found = graph.check(output, 40, in_chunks(40), input_embeds=[(5, np.zeros((30, 1), np.float32), True)])
    assert_same_bits(found, plain.run(plain_output, in_chunks(40)))


@pytest.mark.parametrize("bits", ERRORS)
def test_the_heads_of_latent_attention_run_only_on_the_cpu(bits):
    q, k, v = random_heads(36, 3, 1, 576)
    graph, output = attention_graph(q, k, v, [], bits)
    if DEVICE == "cuda":
        with pytest.raises(DeviceError, match="heads of up to 512"):
            graph.compile(output)
        return
    found = graph.check(output, 36, in_chunks(36), in_chunks(34, 1, 1))
    assert relative_error(found, exact_attention(q, k, v, np.zeros(0), visible_keys(36))) < ERRORS[bits]


@pytest.mark.parametrize(
    "options", [{"sinks": SINKS}, {"softcap": -1}, {"radius": -1}, {"position_bias": normal(0, 1, 4)}]
)
def test_attention_refuses_options_that_do_not_fit(options):
    with pytest.raises(ValueError, match=r"query head|out of range"):
        attention_graph(*random_heads(1, 1, 1, 16), [], 8, **options)


@pytest.mark.parametrize("bits", ERRORS)
@pytest.mark.parametrize(("heads", "radius", "end"), [(2, 0, 0), (10, 0, 0), (2, 500, 0), (2, 0, 257)])
def test_sequences_that_share_kv_blocks_keep_their_own_bits(bits, heads, radius, end):
    if end and DEVICE != "cpu":
        pytest.skip("only the CPU has cross-attention")
    head_size = 16
    qkv = random_heads(400, heads, 2, head_size)
    graph, output = attention_graph(*qkv, [], bits, radius=radius, end_position=end)
    random = np.random.default_rng(0)
    # Each is (the earlier sequence that it branches from, the blocks that it shares, its length, its last step's).
    tree = [(0, 0, 790, 1), (0, 0, 300, 1), (0, 24, 769, 1), (0, 9, 600, 3), (1, 8, 257, 1), (3, 17, 560, 2)]
    tree += [(0, 7, 260, 1), (0, 16, 580, 60), (0, 24, 775, 4), (0, 8, 256 + 5, 5)]
    tokens, tables, blocks = [[]], [[]], iter(random.permutation(100).tolist())
    for index, (parent, shared, length, _) in enumerate(tree):
        own = random.integers(0, 400, length - shared * BLOCK_TOKENS).tolist()
        tokens[index:] = [tokens[parent][: shared * BLOCK_TOKENS] + own]
        tables[index:] = [tables[parent][:shared] + [next(blocks) for _ in own[::BLOCK_TOKENS]]]
    expected = []
    for own, (_, _, length, last) in zip(tokens, tree, strict=True):
        # The reference is slow, so it gets only the last step's queries.
        q, k, v = (x[own].swapaxes(0, 1) for x in qkv)
        visible = np.tile(np.arange(length) < end, (last, 1)) if end else visible_keys(length, radius=radius)[-last:]
        attended = attend(q[:, -last:], k, v, bits, head_size**-0.5, visible)
        expected.append(attended.swapaxes(0, 1).reshape(last, -1))

    for target, threads in itertools.product(TARGETS, (1, 3)):
        program, kv = graph.compile(output, target=target, threads=threads, blocks=100)
        last_tokens, last_sequences = [], []
        for own, table, (_, shared, length, last) in zip(tokens, map(np.int32, tables), tree, strict=True):
            start = shared * BLOCK_TOKENS
            if earlier := own[start:-last]:
                program.run(Step(earlier, [StepSequence(len(earlier), start, table)]), kv)
            last_tokens += own[-last:]
            last_sequences.append(StepSequence(last, length - last, table))
        program.run(Step(last_tokens, last_sequences), kv)
        assert_same_bits(program.read(output), np.concatenate(expected), target)


@pytest.mark.parametrize("bits", ERRORS)
@pytest.mark.parametrize("selected", [[], [299], [599, 100], [0, 597, 598]])
def test_attention_for_the_selected_rows_alone(bits, selected):
    graph, attended = attention_graph(*random_heads(300, 2, 1, 16), [], bits, selected_only=True)
    expected = np.tile(evaluate(graph, graph.weights, range(300))[attended], (2, 1))[selected]
    output = graph.gather_rows(attended)
    sequences = [StepSequence(300, 0, table) for table in np.arange(20, dtype=np.int32).reshape(2, 10)]
    for target in TARGETS:
        program, kv = graph.compile(output, target=target, blocks=20)
        program.run(Step([*range(300)] * 2, sequences, selected), kv)
        assert_same_bits(program.read(output), expected, target)


def test_integer_attention_withstands_key_biases_in_the_hundreds():
    """Qwen2's keys have such biases in the dimensions that RoPE turns slowly. Its queries have smaller ones."""
    q, k, v = random_heads(2048, 1, 1, 128)
    frequencies = rope_frequencies(64, 1e6)

    def error(bits):
        graph, output = attention_graph(q, k, v, frequencies, bits)
        exact = exact_attention(q, k, v, frequencies, visible_keys(len(q)))
        return relative_error(graph.run(output, in_chunks(len(q))), exact)

    unbiased = error(8)
    k[..., [44, 53, 60, 63, 115, 122, 127]] += np.float32([100, -150, 400, -250, 120, 300, -200])
    q[..., [53, 63, 122]] += np.float32([5, -8, 4])
    assert error(8) < min(2 * unbiased, error(16))


def test_values_round_to_fp16_and_saturate_instead_of_overflowing():
    values = np.float32([0, 1 + 2**-11, 1 + 3 * 2**-11, -0.1, 2**-24, 2**-25, 3e-6, 6.1e-5, 65519, 1e9, -1e9, *[1] * 5])
    ones = np.ones((1, 1, 16), np.float32)
    graph, output = attention_graph(ones, ones, values.reshape(1, 1, 16), [], 16)
    np.testing.assert_array_equal(graph.check(output, 1).ravel(), values.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("lead", [0, 20, -20])
def test_the_largest_weights_and_values_do_not_saturate(sign, lead):
    """Every value code is ±127. These leads of the even keys give weight codes of (128, 128), (255, 0) and (0, 255)."""
    q, k, v = np.zeros((3, 40, 1, 16), np.float32)
    q[..., 0], k[::2, :, 0], v[..., 0] = 4, lead, 25 * sign
    graph, output = attention_graph(q, k, v, [], 8)
    np.testing.assert_allclose(graph.check(output, 40), v[:, 0], rtol=0.005)


@pytest.mark.parametrize("magnitude", [0, 1e-30, 1e6])
def test_integer_attention_takes_heads_of_any_magnitude(magnitude):
    q, k, v = (x * np.float32(magnitude) for x in random_heads(40, 1, 1, 32))
    graph, output = attention_graph(q, k, v, [], 8)
    assert np.abs(graph.check(output, 40)).max() <= 1.1 * np.abs(v).max()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bits", ERRORS)
@pytest.mark.parametrize("operand", range(3))
def test_attention_hides_no_nan(target, bits, operand):
    heads = random_heads(40, 1, 1, 48)
    heads[operand][35, 0, 3] = np.nan
    graph, output = attention_graph(*heads, [], bits)
    assert np.isnan(graph.run(output, in_chunks(40), target=target)[35]).any()


def test_rope_takes_explicit_positions_on_several_axes():
    x, frequencies, axes = normal(0, 50, 16), rope_frequencies(6), [0, 2, 1, 0, 2, 1]
    positions = np.random.default_rng(0).integers(0, 2**24, (50, 3), np.int32)
    graph = SmallGraph()
    output = graph.rope(graph.feed(x), graph.rope_table(frequencies, 1.5, axes), 16)
    turns = 1.5 * np.exp(1j * (positions[:, axes].astype(np.float32) * frequencies).astype(np.float64))
    pairs = (x[:, :6] + 1j * x[:, 6:12]) * turns
    expected = np.hstack([pairs.real, pairs.imag, x[:, 12:]])
    np.testing.assert_allclose(graph.check(output, 50, positions=positions), expected, atol=1e-6)
    with pytest.raises(ValueError, match="too few axes"):
        graph.run(output, in_chunks(50), positions=positions[:, :2])
