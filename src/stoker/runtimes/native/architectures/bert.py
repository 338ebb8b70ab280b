"""BERT's graph: learned positions, token types and post-norm layers, with a small head if it reranks."""

import numpy as np
from numpy.typing import NDArray

from stoker.models.families.bert import BertConfig
from stoker.runtimes.base import PoolInput
from stoker.runtimes.native.layers.encoder import EncoderBuilder


class Bert:
    def __init__(self, encoder: EncoderBuilder[BertConfig], *, first_only: bool, scores: bool) -> None:
        """With `first_only`, the result has only each input's first row. `scores` turns that row into a logit."""
        config, params, graph = encoder.config, encoder.params, encoder.graph
        hidden, layers, kinds = config.hidden_size, config.num_hidden_layers, config.type_vocab_size
        self._config = config
        self._positions = params.array("embeddings.position_embeddings.weight", config.max_position_embeddings, hidden)
        self._token_types = np.zeros((1, hidden), np.float32)
        if kinds:
            self._token_types = params.array("embeddings.token_type_embeddings.weight", kinds, hidden)

        words = params.linear("embeddings.word_embeddings", config.vocab_size, hidden, role="embedding")
        x = graph.pointwise(graph.embed(words), plus=encoder.input_embeds(hidden))
        x = encoder.norm(x, "embeddings.LayerNorm")
        for index in range(layers):
            layer = f"encoder.layer.{index}"
            attended = encoder.attend(x, *(f"{layer}.attention.self.{name}" for name in ("query", "key", "value")))
            if first_only and index == layers - 1:
                x, attended = graph.gather_rows(x), graph.gather_rows(attended)
            x = encoder.add_output(x, attended, f"{layer}.attention.output.dense")
            x = encoder.norm(x, f"{layer}.attention.output.LayerNorm")
            x = encoder.add_mlp(x, x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
            x = encoder.norm(x, f"{layer}.output.LayerNorm")
        if scores:
            dense, activation, output = config.head
            (x,) = graph.linear(x, [params.linear(dense, hidden, hidden, role="unquantized")], activation)
            (x,) = graph.linear(x, [params.linear(output, 1, hidden, role="unquantized")])
        self.output = x
        graph.mark_output(x)

        for module in config.unused:
            params.ignore_module(module)
        params.ignore("embeddings.position_ids")
        params.ignore("embeddings.token_type_ids")

    def position_embeds(self, text: PoolInput) -> NDArray[np.float32]:
        positions = self._positions[self._config.positions(text.tokens)]
        rows: NDArray[np.float32] = positions + self._token_types[0]
        if text.second_segment and self._config.pair_token_types and len(self._token_types) > 1:
            rows[text.second_segment :] = positions[text.second_segment :] + self._token_types[1]
        return rows
