"""What encoders need beyond a decoder's kernels, against slow references."""

import math

import numpy as np
import pytest

from stoker._kernels import Device, Program, supported_isas
from tests.kernels.backends import feed, floats
from tests.kernels.test_layers import normal


@pytest.mark.parametrize("width", [7, 64, 75])
def test_a_layer_norm_and_then_a_projection_through_the_exact_gelu(backend, width):
    x, up, weight, bias = normal(1, 19, width) + 40, normal(2, 45, width), normal(3, width), normal(4, width)
    x[0] = 3  # no variance at all
    centred = x - x.mean(1, keepdims=True, dtype=np.float64)
    product = (centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * weight + bias) @ up.T
    expected = product * (1 + np.vectorize(math.erf)(product / math.sqrt(2))) / 2
    np.testing.assert_allclose(backend.encoder_feed_forward(up, x, weight, bias), expected, atol=2e-4)


def test_the_exact_gelu_is_not_its_tanh_form(backend):
    x = np.linspace(-12, 12, 960, dtype=np.float32)
    found = backend.encoder_feed_forward(
        x[:, None].copy(), *np.ones((1, 1, 1), np.float32), *np.ones((2, 1), np.float32)
    )
    np.testing.assert_allclose(found[0], [v * (1 + math.erf(v / math.sqrt(2))) / 2 for v in x.tolist()], atol=2e-6)


def run(program, result, counts, input_embeds):
    sequences = [(count, 0, np.zeros(0, np.int32), None, 0, 0) for count in counts]
    return program.run(result, range(sum(counts)), sequences, [], np.zeros((1, 4), np.uint8), input_embeds)


def new_program():
    return Program(Device(supported_isas()[0], 1))


def test_inserts_replace_their_rows_and_a_retained_buffer_outlives_its_last_use():
    program, x, given = new_program(), normal(1, 9, 5), normal(2, 4, 5)
    program.retain(inserted := program.input_embeds(feed(program, x)))
    (result,) = program.linear(program.pointwise(inserted, 2), [floats(np.eye(5, dtype=np.float32))], "relu")
    found = run(program, result, [4, 5], [(1, given[:3], False), (8, given[3:], True)])
    x[[1, 2, 3, 8]] = given
    np.testing.assert_array_equal(found, np.maximum(2 * x, 0))
    np.testing.assert_array_equal(program.retained(inserted), x)


@pytest.mark.parametrize(
    "input_embeds",
    [[(-1, 2, 5)], [(3, 2, 5)], [(8, 2, 5)], [(9, 1, 5)], [(0, 2, 6)], [(0, 2, 5), (1, 2, 5)], [(5, 1, 5), (0, 1, 5)]],
)
def test_an_insert_that_does_not_fit_is_refused(input_embeds):
    program = new_program()
    result = program.input_embeds(feed(program, normal(1, 9, 5)))
    with pytest.raises(ValueError, match="insert"):
        run(program, result, [4, 5], [(first, normal(2, *shape), True) for first, *shape in input_embeds])
