"""The options of routing and of experts, each against a formula in float64 and against the reference's bits."""

import numpy as np
import pytest

from stoker.graph.operations import Expert, Scoring
from tests.kernels.graphs import SmallGraph, in_chunks, normal

BIAS = np.round(normal(2, 48)) / 4


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(float)))


@pytest.mark.parametrize(
    "scoring",
    [
        Scoring("sigmoid", False),
        Scoring("sigmoid", True, BIAS, 0.25),
        Scoring("sigmoid", True, BIAS, 1e-20, 8, 3),
        Scoring("softmax", False, groups=6, top_groups=2),
    ],
    ids=["sigmoid", "bias", "sigmoid-groups", "softmax-groups"],
)
def test_scoring(scoring):
    scores, scales = np.round(2 * normal(0, 12, 48)) / 2, normal(1, 48)  # Rounding makes ties.
    graph = SmallGraph()
    routing = graph.route(graph.feed(scores), 7, scales, scoring)
    chosen, weights = (graph.check(output, 12, in_chunks(1, 11)) for output in routing[:2])

    size, counted = 48 // scoring.groups, 2 if scoring.function == "sigmoid" else 1
    for row, found, found_weights in zip(scores, chosen, weights, strict=True):
        odds = sigmoid(row) if scoring.function == "sigmoid" else np.exp(row) / np.exp(row).sum()
        values = odds + (0 if scoring.bias is None else scoring.bias)
        group_values = np.round(np.sort(values.reshape(-1, size))[:, -counted:].sum(1), 6)
        groups = sorted(range(scoring.groups), key=lambda group: -group_values[group])[: scoring.top_groups]
        best = sorted(sorted((i for i in range(48) if i // size in groups), key=lambda i: -values[i])[:7])
        assert found.tolist() == best
        total = odds[best].sum() + scoring.epsilon if scoring.normalize else 1
        np.testing.assert_allclose(found_weights, odds[best] / total * scales[best], rtol=2e-6)


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        (Scoring("softmax", bias=BIAS), "needs sigmoid scores"),
        (Scoring("sigmoid", bias=BIAS[1:]), "one value for each expert"),
        *((Scoring(groups=groups), "equal groups") for groups in (0, 5, 48)),
        *((Scoring(groups=8, top_groups=top), "chosen groups") for top in (0, 1, 9)),
    ],
)
def test_scoring_that_does_not_fit_the_experts_is_refused(scoring, message):
    graph = SmallGraph()
    with pytest.raises(ValueError, match=message):
        graph.route(graph.zeros(48), 7, BIAS, scoring)


def test_experts_with_biases_and_clamped_swiglu():
    x, scores = normal(0, 9, 32), normal(1, 9, 3)
    graph = SmallGraph()
    experts, outputs = [], []
    for index in range(3):
        shapes = enumerate([(40, 32), (40, 32), (32, 40)], 3 * index)
        gate, up, down = [(normal(seed, *shape), normal(seed + 9, shape[0])) for seed, shape in shapes]
        experts.append(Expert(*(graph.matrix(weights, bias=bias) for weights, bias in (gate, up, down))))
        gated, linear = (x @ weights.T + bias for weights, bias in (gate, up))
        assert min(gated.max(), linear.max(), -linear.min()) > 7
        gated = np.minimum(gated, 7)
        outputs.append(gated * sigmoid(1.702 * gated) * (np.clip(linear, -7, 7) + 1) @ down[0].T + down[1])
    routing = graph.route(graph.feed(scores), 2, np.ones(3, np.float32))
    output = graph.experts(graph.feed(x), routing, experts, "clamped_swiglu")

    chosen = np.exp(scores) * (scores > scores.min(1, keepdims=True))
    expected = np.einsum("te,eth->th", chosen / chosen.sum(1, keepdims=True), outputs)
    np.testing.assert_allclose(graph.check(output, 9, in_chunks(1, 8)), expected, atol=1e-5 * np.abs(expected).max())
