"""Builds and runs a bidirectional encoder, for text and images."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.models.families.config import EncoderConfig
from stoker.portable_math import rsqrt
from stoker.runtimes.native.backend import Backend, Program, Step, StepSequence
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.sizing import blocks_for

Config = TypeVar("Config", bound=EncoderConfig, covariant=True)
_ACTIVATIONS: dict[str, Any] = {"gelu": "erf_gelu", "relu": "relu"}  # the kernels' "gelu" is the tanh form


class EncoderBuilder(Generic[Config]):
    def __init__(self, config: Config, params: Parameters, graph: Graph) -> None:
        self.config = config
        self.params = params
        self.graph = graph
        self._head_size = config.hidden_size // config.num_attention_heads
        self._padding = config.kv_spec.head_size - self._head_size
        self._cache = graph.kv_cache(config.kv_spec.heads, config.kv_spec.head_size, 16)

    def input_embeds(self, width: int) -> int:
        return self.graph.input_embeds(self.graph.zeros(width))

    def norm(self, x: int, module: str) -> int:
        weight, bias = (self.params.array(f"{module}.{n}", self.config.hidden_size) for n in ("weight", "bias"))
        return self.graph.layer_norm(x, weight, bias, self.config.layer_norm_eps)

    def attend(self, x: int, query: str, key: str, value: str) -> int:
        graph, linear, hidden = self.graph, self.params.linear, self.config.hidden_size
        size, padding = self._head_size, self._padding
        heads = range(self.config.num_attention_heads)
        matrices = [linear(query, hidden, hidden), linear(key, hidden, hidden)]
        q, k, v = graph.linear(x, [*matrices, linear(value, hidden, hidden, role="encoder_value")])
        if padding:
            zeros = (graph.zeros(padding), 0, padding)
            q, k, v = (graph.concat([run for h in heads for run in ((y, h * size, size), zeros)]) for y in (q, k, v))
        graph.store_kv(self._cache, k, v)
        attended = graph.attention(self._cache, q, rsqrt(size))
        return graph.concat([(attended, h * (size + padding), size) for h in heads]) if padding else attended

    def add_output(self, x: int, attended: int, module: str) -> int:
        hidden = self.config.hidden_size
        return self.graph.add_linear(x, attended, self.params.linear(module, hidden, hidden))

    def add_mlp(self, x: int, normed: int, up: str, down: str) -> int:
        graph, linear = self.graph, self.params.linear
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        activation = _ACTIVATIONS.get(self.config.hidden_act, "gelu")
        (activated,) = graph.linear(normed, [linear(up, inner, hidden)], activation)
        return graph.add_linear(x, activated, linear(down, hidden, inner, role="down"))


class Encoder:
    """Uses the decoders' attention, with each sequence passed as bidirectional input embeddings."""

    def __init__(self, backend: Backend, graph: Graph, program: Program) -> None:
        self._backend = backend
        self._graph = graph
        self._program = program
        self._kv = backend.allocate_kv(1, graph.block_bytes)

    def run(
        self, output: int, tokens: Sequence[int], embeds: Sequence[NDArray[np.float32]], selected: Sequence[int] = ()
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
            Step(tokens, sequences, selected, input_embeds), self._kv, self._graph.buffers[output].section
        )
        return self._program.read(output)
