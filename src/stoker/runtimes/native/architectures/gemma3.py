"""Gemma 3: most layers have a window, and each block has a norm before and after it."""

from typing import Literal

from msgspec import structs

from stoker.models.families.config import FULL, SLIDING, DecoderConfig, LayerType, Size
from stoker.models.families.rope import Positive, Rope, Theta
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import Blocks
from stoker.runtimes.native.layers.mlp import gated


class GemmaConfig(DecoderConfig, kw_only=True):
    activation = "gelu"

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    sliding_window_pattern: Size = 6
    rope_theta: Theta = 1_000_000
    rope_local_base_freq: Theta = 10_000
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None

    @property
    def longest_context(self) -> int:
        return self.max_position_embeddings  # it already counts the scaling

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def rope(self, kind: LayerType) -> Rope:
        if kind == FULL:
            return super().rope(kind)
        rope = self.rope_parameters.sliding_attention or Rope()
        return structs.replace(rope, rope_theta=rope.rope_theta or self.rope_local_base_freq)


class Config(GemmaConfig, kw_only=True):
    norm_offset = 1

    num_hidden_layers: Size = 26
    sliding_window: int | None = 4096
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention must be false")


def describe(blocks: Blocks[Config]) -> int:
    config, x = blocks.config, scaled_embedding(blocks)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(blocks, layer, config.layer_type(index))
        attended = attention.attend(*attention.project_and_normalize(x), scale=config.query_pre_attn_scalar**-0.5)
        x = add_attention(blocks, x, attended, attention, layer, last=index == config.num_hidden_layers - 1)
        fed = feed_forward(blocks, x, layer, config.intermediate_size)
        x = add_normed(blocks, x, fed, f"{layer}.post_feedforward_layernorm")
    return capped_logits(blocks, x)


def scaled_embedding(blocks: Blocks[GemmaConfig]) -> int:
    return blocks.embedding(blocks.config.hidden_size**0.5)


def add_normed(blocks: Blocks[GemmaConfig], x: int, update: int, norm: str) -> int:
    return blocks.program.pointwise(blocks.norm(update, norm), plus=x)


def add_attention(
    blocks: Blocks[GemmaConfig], x: int, attended: int, attention: Attention, layer: str, *, last: bool
) -> int:
    if last:
        x, attended = blocks.program.gather_rows(x), blocks.program.gather_rows(attended)
    (update,) = blocks.program.linear(attended, [attention.output()])
    return add_normed(blocks, x, update, f"{layer}.post_attention_layernorm")


def feed_forward(blocks: Blocks[GemmaConfig], x: int, layer: str, inner: int) -> int:
    norm = f"{layer}.pre_feedforward_layernorm"
    activated, down = gated(blocks, blocks.norm(x, norm), f"{layer}.mlp", inner, norm)
    return blocks.program.linear(activated, [down])[0]


def capped_logits(blocks: Blocks[GemmaConfig], x: int) -> int:
    logits, cap = blocks.logits(blocks.norm(x, "model.norm")), blocks.config.final_logit_softcapping
    return blocks.program.pointwise(logits, 1 / cap, "tanh", cap) if cap else logits
