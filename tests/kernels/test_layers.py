"""The other operations have the reference's bits, and the reference is near their exact results."""

import math

import gguf
import numpy as np
import pytest

from stoker._kernels import BLOCK_TOKENS
from stoker.graph.operations import Expert, Scoring
from stoker.runtimes.native.backend import Step, StepSequence
from tests.devices import TARGETS
from tests.kernels.graphs import SmallGraph, assert_same_bits, in_chunks, normal
from tests.kernels.reference.graph import evaluate
from tests.kernels.test_matmul import random_matrix, rounded_to_int8


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "identity": lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "erf_gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    x = np.float32([[*np.linspace(-12, 12, 960), -0.0, 0, 1e-40, -100, 100, 1e9]])
    graph = SmallGraph()
    output = graph.pointwise(graph.feed(x), activation=name)
    np.testing.assert_allclose(graph.check(output, 1), ACTIVATIONS[name](x.astype(np.float64)), atol=2e-6)


@pytest.mark.parametrize("name", ["silu", "gelu", "sigmoid", "tanh", "erf_gelu"])
def test_an_activation_hides_no_nan(name):
    graph = SmallGraph()
    output = graph.pointwise(graph.feed(np.float32([[np.nan, -np.nan]])), activation=name)
    assert np.isnan(graph.run(output, in_chunks(1))).all()


def test_rms_norm_and_swiglu():
    gate, up, x, weight = normal(0, 40, 72), normal(1, 40, 72), normal(2, 9, 72), 1 + normal(3, 72) / 4
    gate[:4] *= 30
    graph = SmallGraph()
    output = graph.gated_linear(graph.rms_norm(graph.feed(x), weight, 1e-5), *map(graph.matrix, (gate, up)), "silu")
    normed = x / np.sqrt(np.mean(np.square(x, dtype=np.float64), axis=1, keepdims=True) + 1e-5) * weight
    expected = ACTIVATIONS["silu"](normed @ gate.T) * (normed @ up.T)
    np.testing.assert_allclose(graph.check(output, 9), expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("width", [7, 64, 75])
def test_layer_norm_of_a_linear_layer_with_an_activation(width):
    x, up, weight, bias = normal(1, 19, 45), normal(2, width, 45) / 7, normal(3, width), normal(4, width)
    x[0] = 0  # This row has no variance.
    graph = SmallGraph()
    (hidden,) = graph.linear(graph.feed(x), [graph.matrix(up)], "sigmoid")
    activated = sigmoid(x.astype(np.float64) @ up.T)
    centred = activated - activated.mean(1, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * weight + bias
    np.testing.assert_allclose(graph.check(graph.layer_norm(hidden, weight, bias, 1e-5), 19), expected, atol=2e-5)


@pytest.mark.parametrize(("low", "high"), [(0.25, 1), (-np.inf, 0), (-np.inf, np.inf)])
def test_clamp(low, high):
    x, graph = normal(0, 9, 37), SmallGraph()
    # The norm would notice a lower bound that had reached the row's padding.
    normed = graph.rms_norm(graph.clamp(graph.feed(x), low, high), np.ones(37, np.float32), 1e-6)
    clamped = x.clip(low, high)
    expected = clamped / np.sqrt((clamped**2).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(graph.check(normed, 9), expected, atol=1e-5)


def test_pointwise_concat_and_per_head_rms_norm():
    x, y, gate, weight = normal(0, 9, 48), normal(1, 9, 37), normal(2, 9, 1), normal(3, 16)
    graph = SmallGraph()
    normed = graph.rms_norm(graph.feed(x), weight, 1e-6)
    capped = graph.pointwise(graph.concat([(normed, 16, 30), (normed, 0, 7)]), 0.5, "tanh", 2, plus=graph.feed(y))
    output = graph.pointwise(graph.feed(gate), activation="sigmoid", times=capped)
    heads = x.reshape(9, 3, 16)
    expected = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * weight).reshape(9, 48)
    expected = (2 * np.tanh(np.hstack([expected[:, 16:46], expected[:, :7]]) / 2) + y) * sigmoid(gate)
    np.testing.assert_allclose(graph.check(output, 9), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "width", "activation", "biased"), [(4, 530, "silu", False), (1, 5, "identity", True)]
)
def test_convolution(count, width, activation, biased):
    x, taps, bias = normal(0, 300, width), normal(1, count, width), normal(2, width) * biased
    graph = SmallGraph()
    output = graph.convolution(graph.feed(x), taps, activation, bias if biased else None)
    padded = np.pad(x.astype(np.float64), [(count - 1, 0), (0, 0)])
    expected = ACTIVATIONS[activation](sum(padded[i : i + 300] * taps[i] for i in range(count)) + bias)
    np.testing.assert_allclose(graph.check(output, 300), expected, atol=1e-5)


def test_delta_rule():
    count, size, key_head_of = 300, 16, [1, 0, 1, 0]
    qkv, decays, beta = normal(0, count, 4 * size + 4 * 64), 8 * normal(1, count, 4), normal(2, count, 4)
    rates, biases = -np.exp(normal(4, 4) - 1), normal(5, 4)
    graph = SmallGraph()
    inputs = map(graph.feed, (qkv, decays, beta))
    output = graph.delta_rule(graph.delta_state(2, size, 4, 64), *inputs, key_head_of, rates, biases)

    q, k, v = (x.reshape(count, -1, n) for x, n in zip(np.split(qkv, [32, 64], axis=1), (size, size, 64), strict=True))
    q, k = ((x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6))[:, key_head_of] for x in (q, k))
    state = np.zeros((4, size, 64))
    expected = []
    for t in range(count):
        state *= np.exp(rates * np.log1p(np.exp(decays[t] + biases)))[:, None, None]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("hk,hv->hkv", k[t], error * sigmoid(beta[t])[:, None])
        expected.append(np.einsum("hk,hkv->hv", q[t], state).ravel() / np.sqrt(size))
    np.testing.assert_allclose(graph.check(output, count), expected, atol=1e-5)


def test_mamba():
    count, group_of = 300, [0, 1, 1]
    xbc, time_steps = normal(0, count, 3 * 64 + 4 * 16), 4 * normal(1, count, 3)
    rates, biases, skips = -np.exp(normal(2, 3) - 1), normal(3, 3), normal(4, 3)
    graph = SmallGraph()
    inputs = graph.feed(xbc), graph.feed(time_steps), None
    output = graph.delta_rule(graph.delta_state(2, 16, 3, 64), *inputs, group_of, rates, biases, skips)

    x, b, c = np.split(xbc.astype(np.float64), [192, 224], axis=1)
    x, b, c = x.reshape(count, 3, 64), b.reshape(count, 2, 16)[:, group_of], c.reshape(count, 2, 16)[:, group_of]
    dt = np.logaddexp(0, time_steps.astype(np.float64) + biases)
    # This is the scan's dual form: causal attention without a softmax, whose weights decay with distance.
    logs = np.cumsum(rates * dt, axis=0)
    weights = np.exp(np.minimum(logs[:, None] - logs, 0)) * np.tri(count)[..., None] * dt
    expected = np.einsum("tsh,shv->thv", np.einsum("thk,shk->tsh", c, b) * weights, x) + skips[:, None] * x
    np.testing.assert_allclose(graph.check(output, count), expected.reshape(count, -1), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("normalize", [True, False])
def test_routing_breaks_ties_by_index(normalize):
    scores, scales = np.round(normal(0, 50, 37)), normal(1, 37)
    graph = SmallGraph()
    routing = graph.route(graph.feed(scores), 18, scales, Scoring(normalize=normalize))
    chosen = np.sort(np.argsort(np.arange(37) / 100 - scores)[:, :18])
    np.testing.assert_array_equal(graph.check(routing.chosen, 50), chosen)
    kept = np.take_along_axis(np.exp(scores), chosen, 1)
    expected = kept / (kept if normalize else np.exp(scores)).sum(1, keepdims=True) * scales[chosen]
    np.testing.assert_allclose(graph.check(routing.weights, 50), expected, rtol=1e-6)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_experts(activation):
    x, scores = normal(0, 300, 64) / 300, normal(1, 300, 5)
    scores[:, 2] += 9  # This expert gets more tokens than fit in one panel.
    graph = SmallGraph()
    experts, outputs = [], []
    for index, format in enumerate(["Q8_0", "Q4_0", "Q5_1", "Q4_1", "IQ4_NL"]):
        shapes = [(format, 40, 64), ("F32", 40, 64), (["F16", "BF16"][index % 2], 64, 40)]
        matrices, (gate, up, down) = zip(*(random_matrix(graph, *shape) for shape in shapes), strict=True)
        experts.append(Expert(*matrices))
        outputs.append(ACTIVATIONS[activation](rounded_to_int8(x) @ gate.T) * (x @ up.T) @ down.T)
    routing = graph.route(graph.feed(scores), 3, np.ones(5, np.float32))
    output = graph.experts(graph.feed(x), routing, experts, activation)

    chosen = np.exp(scores) * (scores >= np.sort(scores)[:, -3:-2])
    expected = np.einsum("te,eth->th", chosen / chosen.sum(1, keepdims=True), outputs)
    found = graph.check(output, 300, [(300, 0, 0)], [(1, 0, 0), (2, 0, 0), (297, 0, 0)])
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_a_row_log_carries_rows_from_step_to_step():
    x = normal(0, 300, 5)
    graph = SmallGraph()
    log, rows = graph.row_log(5), graph.feed(x)
    output = graph.previous_rows(log, rows)
    graph.log_rows(log, rows)
    np.testing.assert_array_equal(graph.check(output, 300), np.pad(x[:-1], [(1, 0), (0, 0)]))


def hybrid_decoder():
    """Returns a graph with every kind of layer, and its output."""
    graph = SmallGraph()

    def matrix(seed, format, rows, columns=64):
        stored = gguf.quantize(normal(seed, rows, columns) / 8, gguf.GGMLQuantizationType[format])
        return graph.matrix(stored, format, normal(seed, rows))

    norm = np.ones(64, np.float32)
    x = graph.input_embeds(graph.feed(normal(0, 50, 64)))
    table = graph.rope_table(np.float32([1, 0.1, 0.01]))
    for bits, window in [(8, 0), (16, 40)]:
        matrices = [matrix(seed, "Q8_0", rows) for seed, rows in enumerate((64, 32, 32))]
        q, k, v = graph.linear(graph.rms_norm(x, norm, 1e-6), matrices)
        cache = graph.kv_cache(2, 16, bits, window)
        graph.store_kv(cache, graph.rope(k, table, 16), v)
        graph.add_linear(x, graph.attention(cache, graph.rope(q, table, 16), 0.25, 1), matrix(3, "Q5_0", 64))

    matrices = [matrix(4, "Q8_0", 96), matrix(5, "F32", 2), matrix(6, "F32", 2)]
    qkv, *gates = graph.linear(graph.rms_norm(x, norm, 1e-6), matrices)
    qkv = graph.convolution(qkv, normal(7, 4, 96), "silu")
    y = graph.delta_rule(graph.delta_state(1, 16, 2, 32), qkv, *gates, [0, 0], np.float32([-1, -2]), normal(8, 2))
    gated = graph.gated_linear(y, matrix(9, "Q8_0", 32), matrix(10, "Q5_0", 32), "gelu")
    x = graph.gather_rows(graph.add_linear(x, gated, matrix(11, "Q8_0", 64, 32)))

    routing = graph.route(graph.linear(x, [matrix(12, "F32", 4)])[0], 2, np.ones(4, np.float32))
    experts = [Expert(*(matrix(seed, "F32", *shape) for shape in [(24, 64), (24, 64), (64, 24)])) for seed in range(4)]
    return graph, graph.experts(x, routing, experts, "silu")


def test_each_sequence_in_a_batch_has_the_bits_of_the_reference():
    # Each sequence has a prefill, a second chunk and a decoding step. The first has more than one segment of keys.
    bounds = [(0, 256, 286, 287), (0, 7, 8, 9), (0, 33, 103, 104)]
    prompts = [[(member + position) % 50 for position in range(ends[-1])] for member, ends in enumerate(bounds)]
    embeds = [normal(member, 4, 64) for member in range(3)]
    graph, output = hybrid_decoder()
    alone = [
        evaluate(graph, graph.weights, prompt, np.array(ends[1:]) - 1, [(2, given, True)])[output]
        for prompt, ends, given in zip(prompts, bounds, embeds, strict=True)
    ]
    blocks = 3 * (288 // BLOCK_TOKENS + graph.slot_bytes // graph.block_bytes)
    for target in TARGETS:
        program, kv = graph.compile(output, target=target, threads=4, blocks=blocks)
        slots = [kv.new_slot() for _ in bounds]
        for index in range(3):
            step = Step([], [], [], [])
            for member, (start, end) in enumerate(ends[index : index + 2] for ends in bounds):
                if index == 0:
                    step.input_embeds.append((len(step.tokens) + 2, embeds[member], True))
                step.tokens.extend(prompts[member][start:end])
                step.selected.append(len(step.tokens) - 1)
                table = np.arange(member, kv.blocks, 3, np.int32)
                step.sequences.append(StepSequence(end - start, start, table, slots[member], start, end))
            program.run(step, kv)
            assert_same_bits(program.read(output), np.stack(alone)[:, index], target)
