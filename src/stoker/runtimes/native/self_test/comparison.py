"""Compares a device with the CPU, on small graphs that use the same kernels as a model."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from numpy.typing import NDArray

from stoker.errors import DeviceError
from stoker.graph import operations as ops
from stoker.graph.graph import Graph
from stoker.models.tensors import QUANT_BLOCKS
from stoker.runtimes.native.backend import Backend
from stoker.runtimes.native.self_test import checks
from stoker.runtimes.native.self_test.checks import Check


def compare_with_cpu(backend: Backend, cpu: Backend, graph: Graph) -> None:
    for name, check in dict(_checks_for(graph)).items():
        if not all(map(_have_equal_bits, check(backend), check(cpu))):
            raise DeviceError(f"in the self-test of {name}, its results differ from the CPU's")


def _have_equal_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.tobytes() == second.tobytes()


def _checks_for(graph: Graph) -> Iterator[tuple[str, Check]]:
    for name in ("norms and activations", "sampling"):
        yield name, checks.CHECKS[name]
    operations = [operation for section in graph.sections for operation in section]
    for format in {matrix.format for operation in operations for matrix in operation.weight_matrices}:
        yield f"{format} weights", partial(checks.matmul_tiles, [format])
    for operation in operations:
        match operation:
            case ops.Attention(cache=ops.KVCache(head_size=size, bits=bits, window=window)):
                name = f"{bits}-bit {'sliding-window' if window else 'full'} attention with heads of {size}"
                options = checks.SCORE_ADJUSTMENTS if operation.adjusts_scores else {}
                options = options if operation.sinks is None else options | checks.SINKS
                yield (
                    name,
                    partial(checks.run_graph, partial(checks.attention, bits, window and 40, size=size, **options)),
                )
            case ops.Experts(experts=[expert, *_]):
                yield "the experts' options", checks.CHECKS["sigmoid routing and clamped SwiGLU"]
                format = expert.gate.format
                width = max(64, QUANT_BLOCKS[format].values)
                yield "experts", partial(checks.run_graph, partial(checks.experts, format=format, width=width))
            case ops.DeltaRule(state=state, beta=None):
                yield "Mamba-2", partial(checks.run_graph, partial(checks.mamba, key_size=state.key_size))
            case ops.DeltaRule(state=state):
                yield "the delta rule", partial(checks.run_graph, partial(checks.delta_rule, key_size=state.key_size))
