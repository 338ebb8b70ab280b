"""A graph refuses bad shapes, and a program refuses bad steps."""

import numpy as np
import pytest

from stoker.graph.operations import Expert
from stoker.runtimes.native.backend import Step, StepSequence
from tests.kernels.graphs import SmallGraph, normal

ONES = np.ones(64, np.float32)
NO_BLOCKS = np.zeros(0, np.int32)


@pytest.mark.parametrize(
    "add",
    [
        lambda graph, x, square: graph.add_linear(x, x, square),
        lambda graph, x, square: graph.linear(graph.zeros(32), [square]),
        lambda graph, x, square: graph.linear(x, [square._replace(bias=ONES[:63])]),
        lambda graph, x, square: graph.gated_linear(x, square, square._replace(rows=32), "silu"),
        lambda graph, x, square: graph.concat([(x, 60, 5)]),
        lambda graph, x, square: graph.rms_norm(x, ONES[:8], 0),
        lambda graph, x, square: graph.layer_norm(x, ONES, ONES[:32], 0),
        lambda graph, x, square: graph.pointwise(x, times=graph.zeros(1)),
        lambda graph, x, square: graph.pointwise(x, plus=graph.gather_rows(x)),
        lambda graph, x, square: graph.route(x, 65, ONES),
        lambda graph, x, square: graph.route(x, 0, ONES),
        lambda graph, x, square: graph.experts(x, graph.route(x, 2, ONES), [Expert(square, square, square)], "silu"),
        lambda graph, x, square: graph.rope(x, graph.rope_table(ONES[:9]), 16),
        lambda graph, x, square: graph.kv_cache(1, 24, 8),
        lambda graph, x, square: graph.store_kv(graph.kv_cache(1, 32, 8), x, x),
        lambda graph, x, square: graph.attention(graph.kv_cache(1, 48, 8), x, 1),
        lambda graph, x, square: graph.attention(graph.kv_cache(1, 64, 8), graph.gather_rows(x), 1),
        lambda graph, x, square: graph.convolution(x, normal(0, 5, 64), "silu"),
        lambda graph, x, square: graph.delta_rule(graph.delta_state(1, 16, 1, 32), x, x, x, [0], ONES, ONES),
        lambda graph, x, square: graph.log_rows(graph.row_log(5), x),
        lambda graph, x, square: (graph.begin_section(), graph.pointwise(x)),
    ],
)
def test_a_bad_shape_is_refused_when_its_operation_is_added(add):
    graph = SmallGraph()
    with pytest.raises(ValueError, match=r"match|differ|must|outside|cannot|range|section"):
        add(graph, graph.zeros(64), graph.matrix(normal(0, 64, 64)))


def test_a_matrix_must_lie_within_the_packed_weights():
    graph = SmallGraph()
    graph.embed(graph.matrix(normal(0, 32, 64))._replace(rows=33))
    with pytest.raises(ValueError, match="does not fit"):
        graph.compile()


@pytest.mark.parametrize(
    ("message", "tokens", "sequence", "selected"),
    [
        ("vocabulary", [32], (1, 0, np.int32([0])), []),
        ("block table is too short", [0], (1, 32, np.int32([0])), []),
        ("outside the pool", [0], (1, 0, np.int32([1])), []),
        ("add up", [0], (2, 0, np.int32([0])), []),
        ("selected", [0], (1, 0, np.int32([0])), [1]),
    ],
)
def test_a_bad_index_is_refused(message, tokens, sequence, selected):
    graph = SmallGraph()
    x = graph.feed(normal(0, 32, 64))
    graph.store_kv(graph.kv_cache(4, 16, 16), x, x)
    program, kv = graph.compile()
    with pytest.raises(ValueError, match=message):
        program.run(Step(tokens, [StepSequence(*sequence)], selected), kv)


def run_two_sequences(graph, outputs, input_embeds):
    program, kv = graph.compile(*outputs)
    program.run(Step(range(9), [StepSequence(4, 0, NO_BLOCKS), StepSequence(5, 0, NO_BLOCKS)], [], input_embeds), kv)
    return map(program.read, outputs)


def test_input_embeds_replace_their_rows_and_an_output_outlives_its_last_use():
    graph = SmallGraph()
    x, given = normal(1, 9, 5), normal(2, 4, 5)
    embedded = graph.input_embeds(graph.feed(x))
    (result,) = graph.linear(graph.pointwise(embedded, 2), [graph.matrix(np.eye(5, dtype=np.float32))], "relu")
    first, last = run_two_sequences(graph, [embedded, result], [(1, given[:3], False), (8, given[3:], True)])
    x[[1, 2, 3, 8]] = given
    np.testing.assert_array_equal(first, x)
    np.testing.assert_array_equal(last, np.maximum(2 * x, 0))


@pytest.mark.parametrize(
    "input_embeds",
    [[(-1, 2, 5)], [(3, 2, 5)], [(8, 2, 5)], [(9, 1, 5)], [(0, 2, 6)], [(0, 2, 5), (1, 2, 5)], [(5, 1, 5), (0, 1, 5)]],
)
def test_misplaced_or_misshapen_input_embeds_are_refused(input_embeds):
    """Each item is (first row, rows, width)."""
    graph = SmallGraph()
    result = graph.input_embeds(graph.feed(normal(1, 9, 5)))
    with pytest.raises(ValueError, match="input embeddings"):
        run_two_sequences(graph, [result], [(first, normal(2, *shape), True) for first, *shape in input_embeds])
