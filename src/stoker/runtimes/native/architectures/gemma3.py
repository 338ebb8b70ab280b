"""Gemma 3's graph, in which attention and the MLP each have a norm before and after them."""

from stoker.models.families.gemma import Gemma3Config, GemmaConfig
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.mlp import gated


def build(builder: ModelBuilder[Gemma3Config]) -> int:
    config = builder.config
    x = builder.embedding(config.hidden_size**0.5)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(builder, layer, index)
        attended = attention.attend(*attention.project_and_normalize(x), scale=config.query_pre_attn_scalar**-0.5)
        x = add_attention(builder, x, attended, attention, layer, last=index == config.num_hidden_layers - 1)
        update = mlp(builder, x, layer, config.intermediate_size)
        x = add_normed(builder, x, update, f"{layer}.post_feedforward_layernorm")
    return capped_logits(builder, x)


def add_normed(builder: ModelBuilder[GemmaConfig], x: int, update: int, norm: str) -> int:
    return builder.program.pointwise(builder.norm(update, norm), plus=x)


def add_attention(
    builder: ModelBuilder[GemmaConfig], x: int, attended: int, attention: Attention, layer: str, *, last: bool
) -> int:
    if last:
        x, attended = builder.program.gather_rows(x), builder.program.gather_rows(attended)
    (update,) = builder.program.linear(attended, [attention.output()])
    return add_normed(builder, x, update, f"{layer}.post_attention_layernorm")


def mlp(builder: ModelBuilder[GemmaConfig], x: int, layer: str, inner: int) -> int:
    norm = f"{layer}.pre_feedforward_layernorm"
    activated, down = gated(builder, builder.norm(x, norm), f"{layer}.mlp", inner, norm)
    return builder.program.linear(activated, [down])[0]


def capped_logits(builder: ModelBuilder[GemmaConfig], x: int) -> int:
    logits = builder.logits(builder.norm(x, "model.norm"))
    cap = builder.config.final_logit_softcapping
    return builder.program.pointwise(logits, 1 / cap, "tanh", cap) if cap else logits
