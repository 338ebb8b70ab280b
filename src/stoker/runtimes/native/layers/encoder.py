"""Builds and runs a bidirectional encoder, for text and images."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.graph.operations import Activation, Floats
from stoker.models.families.config import EncoderConfig
from stoker.portable_math import rsqrt
from stoker.runtimes.native.backend import Backend, Program, Step, StepSequence
from stoker.runtimes.native.weights.packing import Role
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.sizing import blocks_for

Config = TypeVar("Config", bound=EncoderConfig, covariant=True)
# The kernels' name for each of transformers'.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "erf_gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "identity": "identity",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "tanh": "tanh",
}


def layer_norm_weights(params: Parameters, module: str, size: int, *, has_bias: bool) -> tuple[Floats, Floats]:
    weight = params.array(f"{module}.weight", size)
    return weight, params.array(f"{module}.bias", size) if has_bias else np.zeros_like(weight)


class LayerBuilder(Generic[Config]):
    """Adds a layer's norms, output projection and MLP. It makes no KV cache."""

    def __init__(self, config: Config, params: Parameters, graph: Graph) -> None:
        self.config = config
        self.params = params
        self.graph = graph

    def input_embeds(self, width: int) -> int:
        return self.graph.input_embeds(self.graph.zeros(width))

    def norm(self, x: int, module: str, *, has_bias: bool = True) -> int:
        weights = layer_norm_weights(self.params, module, self.config.hidden_size, has_bias=has_bias)
        return self.graph.layer_norm(x, *weights, self.config.layer_norm_eps)

    def add_output(self, x: int, attended: int, module: str) -> int:
        hidden = self.config.hidden_size
        return self.graph.add_linear(x, attended, self.params.linear(module, hidden, hidden))

    def add_mlp(self, x: int, normed: int, up: str, down: str) -> int:
        graph, linear = self.graph, self.params.linear
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        (activated,) = graph.linear(normed, [linear(up, inner, hidden)], ACTIVATIONS[self.config.hidden_act])
        return graph.add_linear(x, activated, linear(down, hidden, inner, role="down"))


class EncoderBuilder(LayerBuilder[Config]):
    """Also adds attention, in one KV cache that all layers reuse."""

    def __init__(self, config: Config, params: Parameters, graph: Graph) -> None:
        super().__init__(config, params, graph)
        self._head_size = config.head_size
        self._padding = config.kv_spec.head_size - self._head_size
        self._cache = graph.kv_cache(config.kv_spec.heads, config.kv_spec.head_size, 16)

    def attend(self, x: int, query: str, key: str, value: str, **options: Any) -> int:
        linear, hidden = self.params.linear, self.config.hidden_size
        matrices = [linear(query, hidden, hidden), linear(key, hidden, hidden)]
        q, k, v = self.graph.linear(x, [*matrices, linear(value, hidden, hidden, role="encoder_value")])
        return self.attention(q, k, v, **options)

    def project_fused(self, x: int, module: str) -> list[int]:
        """Returns the queries, keys and values of a module that stacks their matrices."""
        hidden = self.config.hidden_size
        parts: list[tuple[int, Role]] = [(hidden, "other"), (hidden, "other"), (hidden, "encoder_value")]
        return self.graph.linear(x, self.params.fused(module, parts, hidden))

    def attention(self, q: int, k: int, v: int, *, rope: int | None = None, scale: float = 0, **options: Any) -> int:
        """`rope` is a table that rotates the queries and keys. `options` are those of `Graph.attention`."""
        graph, size, padding = self.graph, self._head_size, self._padding
        heads = range(self.config.num_attention_heads)
        if rope is not None:
            q, k = graph.rope(q, rope, size), graph.rope(k, rope, size)
        if padding:
            zeros = (graph.zeros(padding), 0, padding)
            q, k, v = (graph.concat([run for h in heads for run in ((y, h * size, size), zeros)]) for y in (q, k, v))
        graph.store_kv(self._cache, k, v)
        attended = graph.attention(self._cache, q, scale or rsqrt(size), **options)
        return graph.concat([(attended, h * (size + padding), size) for h in heads]) if padding else attended


class Encoder:
    """Uses the decoders' attention, with each sequence passed as bidirectional input embeddings."""

    def __init__(self, backend: Backend, graph: Graph, program: Program) -> None:
        self._backend = backend
        self._graph = graph
        self._program = program
        self._kv = backend.allocate_kv(1, graph.block_bytes or 64)  # A graph without attention has no KV.

    def run(
        self,
        output: int,
        tokens: Sequence[int],
        embeds: Sequence[NDArray[np.float32]],
        selected: Sequence[int] = (),
        positions: NDArray[np.int32] | None = None,
    ) -> NDArray[np.float32]:
        """Runs whole sequences, each with its own `embeds`. The result is valid until the next run."""
        sequences, input_embeds = [], []
        row = used = 0
        for rows in embeds:
            table = np.arange(used, used + blocks_for(len(rows)), dtype=np.int32)
            sequences.append(StepSequence(len(rows), 0, table))
            input_embeds.append((row, rows, True))
            row += len(rows)
            used += len(table)
        if used > self._kv.blocks:
            self._kv = self._backend.allocate_kv(used, self._kv.block_bytes)
        self._program.run(
            Step(tokens, sequences, selected, input_embeds, positions), self._kv, self._graph.buffers[output].section
        )
        return self.read(output)

    def read(self, output: int) -> NDArray[np.float32]:
        """Returns another output of a section that has run."""
        return self._program.read(output)
