"""Tests the operations that only encoders need: layer norm, the exact GELU and input embeddings."""

import math

import numpy as np
import pytest

from stoker._kernels import Device, Program, supported_isas
from tests.kernels.backends import f32_weights, feed
from tests.kernels.test_layers import normal


@pytest.mark.parametrize("width", [7, 64, 75])
def test_layer_norm_linear_and_erf_gelu_match_the_reference(backend, width):
    x = normal(1, 19, width) + 40
    x[0] = 3  # a row with zero variance
    up = normal(2, 45, width)
    weight, bias = normal(3, width), normal(4, width)
    centred = x - x.mean(1, keepdims=True, dtype=np.float64)
    product = (centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * weight + bias) @ up.T
    expected = product * (1 + np.vectorize(math.erf)(product / math.sqrt(2))) / 2
    np.testing.assert_allclose(backend.encoder_mlp(up, x, weight, bias), expected, atol=2e-4)


def test_erf_gelu_is_exact_and_not_the_tanh_approximation(backend):
    x = np.linspace(-12, 12, 960, dtype=np.float32)
    # With one column, the layer norm outputs its bias of 1, so the product is `x` itself.
    one = np.ones(1, np.float32)
    found = backend.encoder_mlp(x[:, None].copy(), one[None], one, one)
    np.testing.assert_allclose(found[0], [v * (1 + math.erf(v / math.sqrt(2))) / 2 for v in x.tolist()], atol=2e-6)


def run(program, result, counts, input_embeds):
    sequences = [(count, 0, np.zeros(0, np.int32), None, 0, 0) for count in counts]
    return program.run(result, range(sum(counts)), sequences, [], np.zeros((1, 4), np.uint8), input_embeds)


def new_program():
    return Program(Device(supported_isas()[0], 1))


def test_input_embeds_replace_their_rows_and_a_retained_buffer_outlives_its_last_use():
    program = new_program()
    x, given = normal(1, 9, 5), normal(2, 4, 5)
    embedded = program.input_embeds(feed(program, x))
    program.retain(embedded)
    (result,) = program.linear(program.pointwise(embedded, 2), [f32_weights(np.eye(5, dtype=np.float32))], "relu")
    found = run(program, result, [4, 5], [(1, given[:3], False), (8, given[3:], True)])
    x[[1, 2, 3, 8]] = given
    np.testing.assert_array_equal(found, np.maximum(2 * x, 0))
    np.testing.assert_array_equal(program.retained(embedded), x)


@pytest.mark.parametrize(
    "input_embeds",
    [[(-1, 2, 5)], [(3, 2, 5)], [(8, 2, 5)], [(9, 1, 5)], [(0, 2, 6)], [(0, 2, 5), (1, 2, 5)], [(5, 1, 5), (0, 1, 5)]],
)
def test_misplaced_or_misshapen_input_embeds_are_rejected(input_embeds):
    """Each item is (first row, rows, width)."""
    program = new_program()
    result = program.input_embeds(feed(program, normal(1, 9, 5)))
    with pytest.raises(ValueError, match="input embeddings"):
        run(program, result, [4, 5], [(first, normal(2, *shape), True) for first, *shape in input_embeds])
