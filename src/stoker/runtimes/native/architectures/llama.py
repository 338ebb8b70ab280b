"""Llama's graph, which other families use as it is or with their own projections and MLP."""

from collections.abc import Callable

from stoker.models.families.config import DecoderConfig
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.mlp import AddMlp, add_dense


def build(
    builder: ModelBuilder[DecoderConfig],
    *,
    project: Callable[[Attention, int], list[int]] = Attention.project,
    add_mlp: AddMlp = add_dense,
) -> int:
    x = builder.embedding()
    layers = builder.config.num_hidden_layers
    for index in range(layers):
        layer = f"model.layers.{index}"
        attention = Attention(builder, layer, index)
        attended = attention.attend(*project(attention, x))
        x = builder.add_output(x, attended, attention.output(), last=index == layers - 1)
        x = add_mlp(builder, x, layer)
    return builder.logits(builder.norm(x, "model.norm"))
