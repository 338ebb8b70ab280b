import numpy as np
import pytest

from tests.kernels.backends import angles, last_key_pos


def rotated(x, frequencies):
    theta = angles(len(x), frequencies).astype(np.float64)[:, None]
    first, second, rest = np.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
    cosine, sine = np.cos(theta), np.sin(theta)
    return np.concatenate([first * cosine - second * sine, second * cosine + first * sine, rest], axis=-1)


def stored(x, bits):
    """Rounds keys or values as the KV cache does."""
    if bits == 16:
        return x.astype(np.float16).astype(np.float64)
    scales = np.abs(x).max(-1, keepdims=True) / 127
    return np.rint(x / scales) * scales


def reference(q, k, v, frequencies, bits, window=10**6, bidirectional=()):
    group = q.shape[1] // k.shape[1]
    k, v = (np.repeat(stored(x, bits), group, axis=1).swapaxes(0, 1) for x in (rotated(k, frequencies), v))
    scores = rotated(q, frequencies).swapaxes(0, 1) @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])
    unmasked = np.arange(len(q)) <= last_key_pos(len(q), bidirectional)[:, None]
    unmasked &= ~np.tri(len(q), k=-window, dtype=bool)
    scores = np.where(unmasked, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("heads", "kv_heads", "size", "count"), [(3, 1, 64, 530), (2, 2, 80, 290), (14, 1, 16, 270)])
def test_attention_matches_the_reference_however_it_is_chunked(backend, heads, kv_heads, size, count, bits):
    random = np.random.default_rng(size)
    q, k, v = (random.standard_normal((count, n, size), np.float32) for n in (heads, kv_heads, kv_heads))
    q[::7] *= 30  # some softmaxes are nearly one-hot
    frequencies = (1e4 ** -np.linspace(0, 1, size // 2)).astype(np.float32)

    whole = backend.attention(q, k, v, frequencies, bits, [count])
    errors = np.abs(whole - reference(q, k, v, frequencies, bits))
    # A key that lies almost midway between two representable values may round the other way in the reference.
    assert np.median(errors) < 1e-6
    assert errors.max() < (2e-3 if bits == 16 else 5e-2)

    chunks = [1, 30, 2, 219, 3, 2, 1, 1, count - 264, 4, 1]
    np.testing.assert_array_equal(backend.attention(q, k, v, frequencies, bits, chunks), whole)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 1), (2, 2)])
def test_bidirectional_attention_matches_the_reference(backend, heads, kv_heads):
    random = np.random.default_rng(heads)
    bidirectional = [range(3, 40), range(40, 42), range(253, 259), range(270, 530)]
    q, k, v = (random.standard_normal((540, n, 32), np.float32) for n in (heads, kv_heads, kv_heads))
    frequencies = (1e4 ** -np.linspace(0, 1, 16)).astype(np.float32)

    whole = backend.attention(q, k, v, frequencies, 16, [540], bidirectional)
    np.testing.assert_allclose(whole, reference(q, k, v, frequencies, 16, bidirectional=bidirectional), atol=2e-3)
    chunked = backend.attention(q, k, v, frequencies, 16, [3, 37, 212, 7, 1, 270, 10], bidirectional)
    np.testing.assert_array_equal(chunked, whole)


def test_values_round_to_fp16_and_saturate_instead_of_overflowing(backend):
    values = np.float32([0, 1 + 2**-11, 1 + 3 * 2**-11, -0.1, 2**-24, 2**-25, 3e-6, 6.1e-5, 65519, 1e9, -1e9, *[1] * 5])
    ones = np.ones((1, 1, 16), np.float32)
    output = backend.attention(ones, ones, values.reshape(1, 1, 16), np.ones(8, np.float32), 16, [1])
    np.testing.assert_array_equal(output.ravel(), values.clip(-65504, 65504).astype(np.float16))
