"""The matmul has the reference's bits, and the reference is near the exact product."""

import gguf
import numpy as np
import pytest

from stoker._kernels import supported_isas
from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.self_test.data import SCALE_OFFSETS
from stoker.runtimes.native.weights.grid_layouts import GRID_RECODERS
from tests.devices import TARGETS
from tests.kernels.graphs import SmallGraph, in_chunks, normal


def random_matrix(graph, format, rows, columns, fill=None):
    """Returns a matrix of random bits, with finite scales, and its values according to the `gguf` package."""
    random = np.random.default_rng(rows + columns)
    kind = gguf.GGMLQuantizationType[format]
    if format in FLOAT_TYPES:
        values = random.standard_normal((rows, columns)) * 10.0 ** random.integers(-7, 1, (rows, 1))
        stored = gguf.quantize(values.astype(np.float32), kind).view(np.uint8)
    else:
        shape = (rows, columns // QUANT_BLOCKS[format].values, QUANT_BLOCKS[format].size)
        stored = random.integers(0, 256, shape, np.uint8) if fill is None else np.full(shape, fill, np.uint8)
        for at in SCALE_OFFSETS.get(format, [0]):
            scales = random.standard_normal((*shape[:2], 1)) * 10.0 ** random.integers(-6, 1, (rows, 1, 1))
            stored[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
        if format == "MXFP4":
            stored[..., 0] = random.integers(100, 130, shape[:2])
        if format == "IQ1_M":
            stored[..., -1] &= 0xBF  # the top bit of its scale's exponent
        stored = stored.reshape(rows, -1)
    return graph.matrix(stored, format), gguf.dequantize(stored, kind).astype(np.float64)


def rounded_to_int8(x):
    groups = x.reshape(len(x), -1, 32)
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True), np.float32(1e-20)) * np.float32(1 / 127)
    return (np.rint(groups * (1 / scales)) * scales.astype(np.float64)).reshape(x.shape)


def check_product(format, rows, x, *chunkings, fill=None):
    graph = SmallGraph()
    matrix, weights = random_matrix(graph, format, rows, x.shape[1], fill)
    product = graph.check(graph.linear(graph.feed(x), [matrix])[0], len(x), *chunkings)
    x = x.astype(np.float64) if format in FLOAT_TYPES else rounded_to_int8(x)
    assert np.all(np.abs(product - x @ weights.T) <= 1e-6 * (np.abs(x) @ np.abs(weights).T))


@pytest.mark.parametrize("format", QUANT_BLOCKS)
def test_weights_decode_as_the_gguf_package_does(format):
    graph = SmallGraph()
    columns = 4096 if format in GRID_RECODERS else 512  # enough to use every entry of a grid
    matrix, weights = random_matrix(graph, format, 70, columns)
    np.testing.assert_array_equal(graph.check(graph.embed(matrix), 70, in_chunks(70)), weights.astype(np.float32))


def test_the_smallest_scales_of_mxfp4_are_denormals():
    graph = SmallGraph()
    stored = np.uint8([[exponent, *range(3, 256, 16)] for exponent in range(4)])
    decoded = graph.run(graph.embed(graph.matrix(stored, "MXFP4")), in_chunks(4))
    np.testing.assert_array_equal(decoded, gguf.dequantize(stored, gguf.GGMLQuantizationType.MXFP4))


@pytest.mark.parametrize("format", QUANT_BLOCKS)
def test_product_in_tiles_of_every_shape(format):
    x = normal(1, 21, 777 if format in FLOAT_TYPES else 1280)
    x[2] *= 1e5
    x[3, :64] = 0
    check_product(format, 45, x, in_chunks(21), in_chunks(1, 2, 3, 4, 5, 6), in_chunks(3, 1, 1, 16))


@pytest.mark.parametrize("format", [format for format in QUANT_BLOCKS if format not in FLOAT_TYPES])
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_do_not_overflow(format, fill):
    check_product(format, 32, np.repeat(np.float32([[1], [-1]]), 256, axis=1), in_chunks(2), fill=fill)


@pytest.mark.parametrize("format", QUANT_BLOCKS)
def test_product_of_many_tokens(format):
    """A GPU has other tiles for these."""
    check_product(format, 165, normal(2, 331, 75 if format in FLOAT_TYPES else 768), in_chunks(260, 71))


@pytest.mark.parametrize("format", QUANT_BLOCKS)
def test_product_of_long_rows(format):
    check_product(format, 32, normal(3, 9, 4864), in_chunks(1, 3, 5))


def test_product_in_several_panels_of_tokens():
    check_product("Q8_0", 70, normal(3, 601, 544), in_chunks(601), in_chunks(601), in_chunks(300, 301))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
def test_quantizing_hides_no_value_that_is_not_finite(target, value):
    graph = SmallGraph()
    x = graph.feed(np.where(np.eye(32), np.float32(value), normal(0, 32, 32)))
    (output,) = graph.linear(x, [random_matrix(graph, "Q8_0", 32, 32)[0]])
    assert not np.isfinite(graph.run(output, in_chunks(32), target=target)).any()


def test_multiply_adds_round_once():
    """Rounding the sum to a double first would give the next float. Processors without FMA must emulate it so."""
    a, b = 1 + 2**-23, 2**-24 - 2**-47
    x = np.float32([[a, a], [-a, -a], [a, -a], [a * 2**-126, a * 2**-126]])
    graph = SmallGraph()
    (output,) = graph.linear(graph.feed(x), [graph.matrix(np.float32([[1, b]]))])
    np.testing.assert_array_equal(graph.check(output, len(x))[:, 0], x[:, 0])


# `plain_error` is the RMS error of round-to-nearest on standard normal values, without a search for the scales.
@pytest.mark.parametrize(
    ("format", "plain_error"), [("Q8_0", 0.0056), ("Q6_K", 0.0185), ("Q5_K", 0.038), ("Q5_0", 0.042), ("Q4_K", 0.077)]
)
def test_encoders_are_accurate_and_agree_across_instruction_sets(format, plain_error):
    weights = normal(4, 64, 512)
    weights[5] = 0
    weights[6, :32] = 2
    results = []
    for isa in supported_isas():
        results.append(np.empty(weights.size // QUANT_BLOCKS[format].values * QUANT_BLOCKS[format].size, np.uint8))
        CpuBackend(2, isa).quantize(weights, np.ones(512, np.float32), format, results[-1])
        np.testing.assert_array_equal(results[-1], results[0])
    graph = SmallGraph()
    decoded = graph.run(graph.embed(graph.add_packed(results[0], format, 64, 512)), in_chunks(64))
    assert np.sqrt(np.mean((decoded - weights) ** 2)) < plain_error
    assert not decoded[5].any()
