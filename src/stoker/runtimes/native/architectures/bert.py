"""BERT's graph: learned positions, token types and post-norm layers. MPNet adds a relative-position bias."""

import numpy as np

from stoker.graph.operations import Floats
from stoker.models.families.bert import BertConfig
from stoker.runtimes.base import PoolInput
from stoker.runtimes.native.layers.text_encoder import TextEncoderBuilder


def build(model: TextEncoderBuilder[BertConfig]) -> int:
    config, params, graph = model.config, model.params, model.graph
    bias = None
    if buckets := config.relative_buckets():
        table = params.array("encoder.relative_attention_bias.weight", max(buckets) + 1, config.num_attention_heads)
        bias = np.ascontiguousarray(table[buckets].T)
    x = model.norm(_embedding(model), "embeddings.LayerNorm")
    for index in range(config.num_hidden_layers):
        layer = f"encoder.layer.{index}"
        query, key, value = (f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))
        attended = model.attend(x, query, key, value, position_bias=bias)
        if model.first_only and index == config.num_hidden_layers - 1:
            x, attended = graph.gather_rows(x), graph.gather_rows(attended)
        x = model.add_output(x, attended, f"{layer}.attention.output.dense")
        x = model.norm(x, f"{layer}.attention.output.LayerNorm")
        x = model.add_mlp(x, x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
        x = model.norm(x, f"{layer}.output.LayerNorm")
    return x


def _embedding(model: TextEncoderBuilder[BertConfig]) -> int:
    config, params = model.config, model.params
    table = params.array("embeddings.position_embeddings.weight", config.max_position_embeddings, config.hidden_size)
    types = model.token_types(config.type_vocab_size)
    params.ignore("embeddings.position_ids")
    params.ignore("embeddings.token_type_ids")

    def positions_and_types(text: PoolInput) -> Floats:
        positions = table[config.positions(text.tokens)]
        rows: Floats = positions + types[0]
        if text.second_segment and config.pair_token_types and len(types) > 1:
            rows[text.second_segment :] = positions[text.second_segment :] + types[1]
        return rows

    return model.embedding("embeddings.word_embeddings", positions_and_types)
