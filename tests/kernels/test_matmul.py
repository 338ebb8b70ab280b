import gguf
import numpy as np
import pytest

from stoker._kernels import Device, Program, Weights, supported_isas
from stoker.models.tensors import QUANT_BLOCKS
from tests.kernels.backends import Local, pack_rows

FLOAT_FORMATS = ["F32", "F16", "BF16"]
# The byte offsets of the fp16 scales in a quantization block. The other formats have one, at offset 0.
HALF_SCALES_AT = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def random_matrix(format, rows, columns, fill=None):
    """Returns packed weights of random bits, with finite scales, and their values according to the `gguf` package."""
    random = np.random.default_rng(rows + columns)
    kind = gguf.GGMLQuantizationType[format]
    if format in FLOAT_FORMATS:
        values = random.standard_normal((rows, columns)) * 10.0 ** random.integers(-7, 1, (rows, 1))
        stored = gguf.quantize(values.astype(np.float32), kind).view(np.uint8)
    else:
        shape = (rows, columns // QUANT_BLOCKS[format].values, QUANT_BLOCKS[format].size)
        stored = random.integers(0, 256, shape, np.uint8) if fill is None else np.full(shape, fill, np.uint8)
        for at in HALF_SCALES_AT.get(format, [0]):
            scales = random.standard_normal((*shape[:2], 1)) * 10.0 ** random.integers(-6, 1, (rows, 1, 1))
            stored[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
        stored = stored.reshape(rows, -1)
    return pack_rows(stored, format), gguf.dequantize(stored, kind).astype(np.float64)


def rounded_to_int8(x):
    groups = x.reshape(len(x), -1, 32)
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True), np.float32(1e-20)) * np.float32(1 / 127)
    return (np.rint(groups * (1 / scales)) * scales.astype(np.float64)).reshape(x.shape)


def assert_product(product, weights, x, format):
    x = x.astype(np.float64) if format in FLOAT_FORMATS else rounded_to_int8(x)
    assert np.all(np.abs(product - x @ weights.T) <= 1e-6 * (np.abs(x) @ np.abs(weights).T))


@pytest.mark.parametrize("format", QUANT_BLOCKS)
def test_weights_decode_as_the_gguf_package_does(backend, format):
    packed, weights = random_matrix(format, 70, 512)
    np.testing.assert_array_equal(backend.dequantize(packed, format, 70, 512), weights.astype(np.float32))


@pytest.mark.parametrize("format", QUANT_BLOCKS)
def test_product_matches_the_reference_and_is_batch_invariant(backend, format):
    columns = 777 if format in FLOAT_FORMATS else 1280
    packed, weights = random_matrix(format, 45, columns)
    x = np.random.default_rng(1).standard_normal((19, columns), np.float32)
    x[2] *= 1e5
    x[3, :64] = 0
    whole = backend.matmul(packed, format, 45, x)
    assert_product(whole, weights, x, format)
    for start, end in [(0, 1), (3, 4), (1, 3), (2, 5), (4, 8), (8, 13), (5, 17), (1, 19)]:
        np.testing.assert_array_equal(backend.matmul(packed, format, 45, x[start:end]), whole[start:end])


@pytest.mark.parametrize("format", [format for format in QUANT_BLOCKS if format not in FLOAT_FORMATS])
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_codes_do_not_overflow(backend, format, fill):
    packed, weights = random_matrix(format, 32, 256, fill)
    x = np.repeat(np.float32([[1], [-1]]), 256, axis=1)
    assert_product(backend.matmul(packed, format, 32, x), weights, x, format)


def test_rms_norm_and_swiglu_match_the_reference(backend):
    random = np.random.default_rng(2)
    gate, up, x = (random.standard_normal(shape, np.float32) for shape in [(40, 72), (40, 72), (9, 72)])
    gate[:4] *= 30
    norm = random.uniform(0.5, 1.5, 72).astype(np.float32)
    normed = x / np.sqrt(np.mean(np.square(x, dtype=np.float64), axis=1, keepdims=True) + 1e-5) * norm
    gated = normed @ gate.T
    expected = gated * (1 + np.tanh(gated / 2)) / 2 * (normed @ up.T)
    np.testing.assert_allclose(backend.gated_mlp(gate, up, x, norm), expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("isa", supported_isas())
def test_the_product_does_not_depend_on_threads_or_token_panels(isa):
    packed, _ = random_matrix("Q8_0", 200, 1024)
    x = np.random.default_rng(3).standard_normal((601, 1024), np.float32)
    alone = np.concatenate([Local(isa, 1).matmul(packed, "Q8_0", 200, part) for part in np.array_split(x, 9)])
    for threads in (2, 3, 7):
        np.testing.assert_array_equal(Local(isa, threads).matmul(packed, "Q8_0", 200, x), alone)


# `plain_error` is the RMS error of round-to-nearest on standard normal values, without a search for the scales.
@pytest.mark.parametrize(
    ("format", "plain_error"), [("Q8_0", 0.0056), ("Q6_K", 0.0185), ("Q5_K", 0.038), ("Q5_0", 0.042), ("Q4_K", 0.077)]
)
def test_encoders_are_accurate_and_agree_across_instruction_sets(format, plain_error):
    weights = np.random.default_rng(4).standard_normal((64, 512), np.float32)
    weights[5] = 0
    weights[6, :32] = 2
    results = []
    for isa in supported_isas():
        results.append(np.empty(weights.size // QUANT_BLOCKS[format].values * QUANT_BLOCKS[format].size, np.uint8))
        Device(isa, 2).encode(weights, np.ones(512, np.float32), format, results[-1])
        np.testing.assert_array_equal(results[-1], results[0])
    decoded = Local(supported_isas()[-1]).dequantize(results[0], format, 64, 512)
    assert np.sqrt(np.mean((decoded - weights) ** 2)) < plain_error
    assert not decoded[5].any()


def test_bad_shapes_and_indices_raise_instead_of_crashing():
    packed, _ = random_matrix("Q8_0", 32, 64)
    with pytest.raises(ValueError, match="shape"):
        Weights(packed, "Q8_0", 33, 64)
    program = Program(Device(supported_isas()[-1], 1))
    table = Weights(packed, "Q8_0", 32, 64)
    x = program.embed(table)
    with pytest.raises(ValueError, match="output"):
        program.add_linear(x, x, table)
    result = program.attend(program.kv_cache(4, 16, 16), x, x, x, program.rope_table(np.ones(8, np.float32), 1), 1)
    pool = np.zeros((1, program.block_bytes), np.uint8)
    block_table = np.int32([0])
    for message, tokens, sequence, selected in [
        ("vocabulary", [32], (1, 0, block_table), []),
        ("block table is too short", [0], (1, 32, block_table), []),
        ("outside the pool", [0], (1, 0, block_table + 1), []),
        ("add up", [0], (2, 0, block_table), []),
        ("selected", [0], (1, 0, block_table), [1]),
    ]:
        with pytest.raises(ValueError, match=message):
            program.run(result, tokens, [(*sequence, None, 0, 0)], selected, pool)
