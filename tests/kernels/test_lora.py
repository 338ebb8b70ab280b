"""Each token's adapter adds its low-rank term to a matmul with the reference's bits, in any batch."""

import gguf
import numpy as np
import pytest

from stoker.runtimes.native.backend import Step, StepSequence
from stoker.runtimes.native.weights.lora import low_rank
from tests.devices import DEVICE, TARGETS
from tests.kernels.graphs import SmallGraph, assert_same_bits, normal
from tests.kernels.reference.graph import evaluate
from tests.kernels.test_matmul import random_matrix

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU backend takes adapters")
TABLE = np.zeros(16, np.int32)


def build(format, width, tokens):
    """Returns a graph with every kind of matmul, its output, and each target's shape."""
    graph, shapes = SmallGraph(), []

    def matrix(rows, columns, bias=None):
        shapes.append((rows, columns))
        return random_matrix(graph, format, rows, columns)[0]._replace(target=len(shapes) - 1, bias=bias)

    x = graph.feed(normal(0, tokens, width) / 100)
    residual, other = graph.linear(x, [matrix(45, width, normal(1, 45)), matrix(64, width)], "tanh")
    gated = graph.gated_linear(other, matrix(32, 64), matrix(32, 64), "silu")
    return graph, graph.add_linear(graph.gather_rows(residual), graph.gather_rows(gated), matrix(45, 32)), shapes


def terms_for(shapes, ranks, format):
    return {
        target: low_rank(normal(rank, rank, columns), normal(target, rows, rank), 0.7, format)
        for target, ((rows, columns), rank) in enumerate(zip(shapes, ranks, strict=True))
        if rank
    }


@pytest.mark.parametrize(
    ("format", "width", "lengths"),
    [("Q8_0", 96, [1, 3, 2, 1, 1, 5]), ("F16", 77, [1, 1, 1, 1]), ("Q4_0", 32, [70, 7, 9, 150, 90])],
)
def test_sequences_with_different_adapters_share_a_step(format, width, lengths):
    count = sum(lengths)
    graph, output, shapes = build(format, width, count)
    adapters = [terms_for(shapes, [3, 16, 5, 21, 8], format), None, terms_for(shapes, [0, 1, 0, 4, 33], format)]
    chosen = [index % 3 for index in range(len(lengths))]
    selected = [row for row in reversed(range(count)) if row % 5 != 4]
    alone = [evaluate(graph, graph.weights, range(count), selected, terms=terms)[output] for terms in adapters]
    assert not np.array_equal(alone[0], alone[1])
    expected = np.stack(alone)[np.repeat(chosen, lengths)[selected], np.arange(len(selected))]
    for threads, target in enumerate(TARGETS, 1):
        program, kv = graph.compile(output, target=target, threads=threads)
        made = [terms and program.make_adapter(terms) for terms in adapters]
        sequences = [StepSequence(length, 0, TABLE) for length in lengths]
        program.run(Step(range(count), sequences, selected, adapters=[made[index] for index in chosen]), kv)
        assert_same_bits(program.read(output), expected, target)


@pytest.mark.parametrize(("format", "error"), [("Q8_0", 0.02), ("F16", 0.001)])
def test_the_reference_is_near_the_exact_product(format, error):
    graph = SmallGraph()
    x, a, b = normal(0, 5, 224), normal(1, 6, 224) * 1e-7, normal(2, 50, 6) * 1e6
    (output,) = graph.linear(
        graph.feed(x),
        [
            graph.matrix(
                gguf.quantize(np.zeros((50, 224), np.float32), gguf.GGMLQuantizationType[format]), format
            )._replace(target=0)
        ],
    )
    found = evaluate(graph, graph.weights, range(5), terms={0: low_rank(a, b, 3, format)})[output]
    exact = 3 * x.astype(np.float64) @ a.T @ b.T
    assert np.linalg.norm(found - exact) < error * np.linalg.norm(exact)


def test_an_adapter_must_match_its_program():
    graph, output, shapes = build("F16", 32, 1)
    (program, kv), (other, _) = graph.compile(output), graph.compile(output)
    terms = terms_for(shapes, [4] * 5, "F16")
    for wrong, message in [({5: terms[0]}, "no matmul has"), ({2: terms[0]}, "does not match its matrix")]:
        with pytest.raises(ValueError, match=message):
            program.make_adapter(wrong)
    for adapters, message in [([other.make_adapter(terms)], "another program"), ([None] * 2, "match the sequences")]:
        with pytest.raises(ValueError, match=message):
            program.run(Step([0], [StepSequence(1, 0, TABLE)], adapters=adapters), kv)
