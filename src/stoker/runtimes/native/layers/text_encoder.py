"""Adds the layers of an encoder that embeds or reranks text."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from stoker.graph.graph import Graph
from stoker.graph.operations import Floats, Matrix
from stoker.models.families.config import FULL, LayerType
from stoker.models.families.text_encoder import RotaryEncoderConfig, TextEncoderConfig
from stoker.runtimes.base import PoolInput
from stoker.runtimes.native.layers.encoder import ACTIVATIONS, EncoderBuilder
from stoker.runtimes.native.weights.parameters import Parameters

Config = TypeVar("Config", bound=TextEncoderConfig, covariant=True)


class TextEncoderBuilder(EncoderBuilder[Config]):
    def __init__(self, config: Config, params: Parameters, graph: Graph, *, first_only: bool) -> None:
        super().__init__(config, params, graph)
        self.first_only = first_only  # whether the graph may keep only each input's first row
        self.output = -1
        # Gives an input's embeddings, which also mark it as a bidirectional span.
        self.embeds_of: Callable[[PoolInput], Floats] = lambda text: np.zeros((len(text.tokens), 1), np.float32)
        self._rope_tables: dict[LayerType, int] = {}

    def embedding(self, module: str, added: Callable[[PoolInput], Floats] | None = None) -> int:
        """`added` gives the rows that are added to an input's token embeddings."""
        config, graph = self.config, self.graph
        x = graph.embed(self.params.linear(module, config.vocab_size, config.hidden_size, role="embedding"))
        if added is None:
            self.input_embeds(1)
            return x
        self.embeds_of = added
        return graph.pointwise(x, plus=self.input_embeds(config.hidden_size))

    def token_types(self, count: int) -> Floats:
        hidden = self.config.hidden_size
        if not count:
            return np.zeros((1, hidden), np.float32)
        return self.params.array("embeddings.token_type_embeddings.weight", count, hidden)

    def rotary_attention(
        self: "TextEncoderBuilder[RotaryEncoderConfig]", index: int, q: int, k: int, v: int, scale: float = 0
    ) -> int:
        config = self.config
        kind = config.layer_type(index)
        if kind not in self._rope_tables:
            rope, trained = config.rope(kind), config.max_position_embeddings
            frequencies = rope.frequencies(config.head_size, trained, trained).astype(np.float32)
            self._rope_tables[kind] = self.graph.rope_table(frequencies, rope.magnitude(trained))
        radius = 0 if kind == FULL else config.radius
        return self.attention(q, k, v, rope=self._rope_tables[kind], scale=scale, radius=radius)

    def gated_mlp(self, x: int, gate: Matrix, up: Matrix, down: str, activation: str) -> tuple[int, Matrix]:
        """Returns activation(gate(x)) * up(x), and the down projection."""
        matrix = self.params.linear(down, self.config.hidden_size, self.config.intermediate_size, role="down")
        return self.graph.gated_linear(x, gate, up, ACTIVATIONS[activation]), matrix
