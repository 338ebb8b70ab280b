"""The operations of latent attention, which only the CPU has, and the queries' scale in long contexts."""

import gguf
import numpy as np
import pytest

from tests.devices import DEVICE
from tests.kernels.graphs import SmallGraph, in_chunks, normal

cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="the CUDA backend has no latent attention")


@cpu_only
@pytest.mark.parametrize(("heads", "size", "chunks"), [(5, 32, (250, 1, 9, 1, 1)), (27, 576, (32, 1, 1))])
def test_a_latent_cache_stores_each_token_once(heads, size, chunks):
    count = sum(chunks)
    q, latent = normal(0, count, heads, size), normal(1, count, size)
    graph = SmallGraph()
    cache, stored = graph.kv_cache(1, size, 16, latent=True), graph.feed(latent)
    graph.store_kv(cache, stored, stored)
    found = graph.check(graph.attention(cache, graph.feed(q), 0.1), count, in_chunks(*chunks))
    assert graph.block_bytes == 32 * size * 2
    weights = np.exp(0.1 * q @ latent.T) * np.tri(count)[:, None]
    np.testing.assert_allclose(found, (weights / weights.sum(-1, keepdims=True) @ latent).reshape(count, -1), atol=0.01)


@cpu_only
@pytest.mark.parametrize(("format", "rows", "columns"), [("F32", 40, 24), ("Q8_0", 48, 64)])
def test_each_head_has_its_own_matrix(format, rows, columns):
    x, weights = normal(0, 280, 3, 80), normal(1, 3, rows, columns)
    graph = SmallGraph()
    matrices = [graph.matrix(gguf.quantize(one, gguf.GGMLQuantizationType[format]), format) for one in weights]
    found = graph.check(graph.head_linear(graph.feed(x), matrices), 280, in_chunks(280), in_chunks(1, 2, 277))
    expected = np.einsum("thc,hrc->thr", x[..., :columns], weights).reshape(280, -1)
    np.testing.assert_allclose(found, expected, atol=1e-4 if format == "F32" else 0.4)


def test_a_rope_table_grows_after_each_period():
    graph, positions = SmallGraph(), np.arange(70)[:, None]
    table = graph.rope_table(np.float32([1, 0.125]), 1.5, growth=0.1, period=16)
    angles, magnitudes = positions * [1, 0.125], 1.5 * (1 + 0.1 * np.log(1 + positions // 16))
    expected = np.hstack([np.cos(angles), np.sin(angles)]) * magnitudes
    np.testing.assert_allclose(graph.check(table, 70, in_chunks(33, 37)), expected, atol=1e-6)
