"""Llama 1 to 3, and the many models that share their layout, such as SmolLM2 and TinyLlama."""

from collections.abc import Callable
from typing import Any, Literal

from stoker.models.families.config import FULL, DecoderConfig
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import Blocks
from stoker.runtimes.native.layers.mlp import add_dense


class Config(DecoderConfig, kw_only=True):
    known_layer_types = (FULL,)

    num_local_experts: Literal[0] = 0  # GGUF files call Mixtral "llama" too


def describe(
    blocks: Blocks[DecoderConfig],
    *,
    project: Callable[[Attention, int], list[int]] = Attention.project,
    rotates: Callable[[int], bool] = lambda index: True,
    add_feed_forward: Callable[[Blocks[Any], int, str], int] = add_dense,
) -> int:
    """The keywords are the places where its descendants differ."""
    x, layers = blocks.embedding(), blocks.config.num_hidden_layers
    for index in range(layers):
        layer = f"model.layers.{index}"
        attention = Attention(blocks, layer, blocks.config.layer_type(index))
        attended = attention.attend(*project(attention, x), rotate=rotates(index))
        x = blocks.add_output(x, attended, attention.output(), last=index == layers - 1)
        x = add_feed_forward(blocks, x, layer)
    return blocks.logits(blocks.norm(x, "model.norm"))
