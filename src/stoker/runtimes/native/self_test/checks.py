"""Small graphs with random weights, whose results must have the recorded bits on every backend."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import BLOCK_TOKENS, STRIP_ROWS
from stoker.graph import operations as ops
from stoker.graph.graph import Graph
from stoker.graph.operations import Activation, Buffer, Expert, Matrix
from stoker.models.tensors import QUANT_BLOCKS
from stoker.protocol.sampling import SAMPLER_DEFAULTS, SamplerParams
from stoker.runtimes.native.backend import Backend, Step, StepSequence
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.self_test.data import hash_arrays, random_bytes, random_floats, random_matrix
from stoker.runtimes.native.weights.layouts import interleave
from stoker.runtimes.sampling import Draw, SampleRequest, Scoring

Results = Iterator[NDArray[Any]]
Check = Callable[[Backend], Results]

RECORDED = Path(__file__).with_name("hashes.json")
_STEPS = (250, 19, 3, 1)  # the tokens of each step, which together reach a second segment of attention's keys
_VOCAB = 256


class _RandomGraph(Graph):
    """Makes up its own weights."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = bytearray()

    def matrix(self, format: str, rows: int, columns: int) -> Matrix:
        offset = len(self.weights)
        self.weights += interleave(random_matrix(str(offset), format, rows, columns), format).data
        return Matrix(format, rows, columns, offset)

    def random_rows(self, width: int) -> Buffer:
        return self.pointwise(self.embed(self.matrix("F32", _VOCAB, width)), pre_scale=16)


def run_graph(
    build: Callable[[_RandomGraph], Sequence[Buffer]], backend: Backend, steps: Sequence[int] = _STEPS
) -> Results:
    graph = _RandomGraph()
    outputs = build(graph)
    for output in outputs:
        graph.mark_output(output)
    program = backend.compile(graph, np.frombuffer(graph.weights, np.uint8))
    tokens = random_bytes("tokens", sum(steps)).tolist()
    table = np.arange(len(tokens) // BLOCK_TOKENS + 1, dtype=np.int32)
    kv = backend.allocate_kv(len(table), graph.block_bytes or 4, graph.slot_bytes)
    slot = kv.new_slot() if graph.slot_bytes else None
    start = 0
    for count in steps:
        end = start + count
        program.run(Step(tokens[start:end], [StepSequence(count, start, table, slot, start, end)]), kv)
        yield from map(program.read, outputs)
        start = end


def _matmul(format: str, graph: _RandomGraph, columns: int = 256) -> list[Buffer]:
    x = graph.embed(graph.matrix(format, _VOCAB, columns))
    return graph.linear(x, [graph.matrix(format, 2 * STRIP_ROWS, columns)])


def matmul_tiles(formats: Iterable[str], backend: Backend) -> Results:
    """Runs each size of tile that a GPU has, over enough columns that it reuses its shared memory."""
    for format in formats:
        yield from run_graph(partial(_matmul, format, columns=4608), backend, steps=(6, 3, 1))
        yield from run_graph(partial(_matmul, format, columns=768), backend, steps=(257, 65))


SINKS: dict[str, Any] = {"sinks": random_floats("sinks", 2)}
SCORE_ADJUSTMENTS: dict[str, Any] = {"softcap": 0.5, "position_bias": random_floats("position bias", 2, 9)}


def attention(bits: int, window: int, graph: _RandomGraph, size: int = 64, **options: Any) -> list[Buffer]:
    table = graph.rope_table(np.abs(random_floats("frequencies", size // 2)))
    queries, keys = (graph.rope(graph.random_rows(heads * size), table, size) for heads in (2, 1))
    cache = graph.kv_cache(1, size, bits, window)
    graph.store_kv(cache, keys, graph.random_rows(size))
    return [graph.attention(cache, queries, 0.125, **options)]


def _norms_and_activations(graph: _RandomGraph) -> list[Buffer]:
    x, (weight, bias) = graph.random_rows(72), random_floats("norm", 2, 72)
    norms = [graph.rms_norm(x, weight, 1e-6), graph.layer_norm(x, weight, bias, 1e-6)]
    activations = [name for name in get_args(Activation) if name != "clamped_swiglu"]  # That one needs a gated MLP.
    return norms + [graph.pointwise(x, 4, activation) for activation in activations]


def experts(graph: _RandomGraph, format: str = "Q8_0", width: int = 64) -> list[Buffer]:
    routing = graph.route(graph.random_rows(4), 2, random_floats("scales", 4))
    matrices = [Expert(*(graph.matrix(format, width, width) for _ in Expert._fields)) for _ in range(4)]
    return [graph.experts(graph.random_rows(width), routing, matrices, "silu")]


def _expert_options(graph: _RandomGraph) -> list[Buffer]:
    scales, bias = random_floats("routing", 2, 8)
    routing = graph.route(graph.random_rows(8), 3, scales, ops.Scoring("sigmoid", True, bias, 1e-6, 4, 2))
    matrices = [Expert(*(graph.matrix("Q8_0", 32, 32) for _ in Expert._fields)) for _ in range(8)]
    return [graph.experts(graph.pointwise(graph.random_rows(32), 8), routing, matrices, "clamped_swiglu")]


def _latent_attention(graph: _RandomGraph) -> list[Buffer]:
    cache, latent = graph.kv_cache(1, 64, 16, latent=True), graph.random_rows(64)
    graph.store_kv(cache, latent, latent)
    queries = graph.head_linear(graph.random_rows(64), [graph.matrix("Q8_0", 64, 32) for _ in range(2)])
    return [graph.attention(cache, queries, 0.125)]


def delta_rule(graph: _RandomGraph, key_size: int = 32) -> list[Buffer]:
    width = 2 * key_size + 64
    qkv = graph.convolution(graph.random_rows(width), random_floats("taps", 4, width), "silu")
    rates, biases = -np.abs(random_floats("decays", 2, 2))
    decays, beta = graph.random_rows(2), graph.random_rows(2)
    state = graph.delta_state(key_heads=1, key_size=key_size, value_heads=2, value_size=32)
    return [graph.delta_rule(state, qkv, decays, beta, (0, 0), rates, biases)]


def mamba(graph: _RandomGraph, key_size: int = 32) -> list[Buffer]:
    xbc, time_steps = graph.random_rows(64 + 2 * key_size), graph.random_rows(2)
    rates, biases, skips = -np.abs(random_floats("decays", 3, 2))
    state = graph.delta_state(key_heads=1, key_size=key_size, value_heads=2, value_size=32)
    return [graph.delta_rule(state, xbc, time_steps, None, (0, 0), rates, biases, skips)]


def _quantization(backend: Backend) -> Results:
    assert isinstance(backend, CpuBackend)
    rows, importance = random_floats("rows", STRIP_ROWS, 256), np.abs(random_floats("importance", 256))
    for format in ("Q8_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"):
        block = QUANT_BLOCKS[format]
        packed = np.empty(rows.size // block.values * block.size, np.uint8)
        backend.quantize(rows, importance, format, packed)
        yield packed


def _sampling(backend: Backend) -> Results:
    filters = SamplerParams(top_k=500, top_p=0.9, typical_p=0.9, dynatemp_range=0.5)
    params = cast(SamplerParams, SAMPLER_DEFAULTS | filters)
    rows = random_floats("logits", 16, 5003) * np.float32(8)
    requests = [SampleRequest(Draw(row, params, 1, index), Scoring(row, top=3)) for index, row in enumerate(rows)]
    for sample in backend.sample(requests):
        yield np.array([sample.token, sample.logprob, *sample.top_ids, *sample.top_logprobs])


CHECKS: dict[str, Check] = {
    **{f"{format} weights": partial(run_graph, partial(_matmul, format)) for format in QUANT_BLOCKS},
    **{
        f"{bits}-bit {kind} attention": partial(run_graph, partial(attention, bits, window))
        for bits in (8, 16)
        for kind, window in (("full", 0), ("sliding-window", 40))
    },
    "attention's options": partial(run_graph, partial(attention, 8, 0, radius=100, **SINKS, **SCORE_ADJUSTMENTS)),
    "matmul tiles": partial(matmul_tiles, ("Q8_0", "Q4_K", "BF16")),
    "norms and activations": partial(run_graph, _norms_and_activations),
    "experts": partial(run_graph, experts),
    "sigmoid routing and clamped SwiGLU": partial(run_graph, _expert_options),
    "latent attention": partial(run_graph, _latent_attention),
    "the delta rule": partial(run_graph, delta_rule),
    "Mamba-2": partial(run_graph, mamba),
    "quantization": _quantization,
    "sampling": _sampling,
}
_CPU_ONLY = ("latent attention", "quantization")


def run_checks(backend: Backend) -> None:
    """Prints each check's name before it starts, so that the last line also names a check that crashes."""
    recorded = json.loads(RECORDED.read_text())["hashes"]
    for name, check in CHECKS.items():
        if name in _CPU_ONLY and not isinstance(backend, CpuBackend):
            continue
        print(name, flush=True)
        if hash_arrays(check(backend)) != recorded[name]:
            raise SystemExit("the results differ from the recorded bits")
