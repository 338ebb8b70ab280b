"""Gemma 4: Gemma 3's layers, with wider global heads, and perhaps shared KV, inputs for each layer and experts."""

from typing import Literal

import msgspec
import numpy as np

from stoker.models.families.config import FULL, Count, HeadSize, LayerType, Size
from stoker.models.families.rope import Rope
from stoker.runtimes.native.architectures import gemma3
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import Blocks
from stoker.runtimes.native.layers.mlp import Experts


class Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: HeadSize | None = None
    num_key_value_heads: Size | None = None


class Config(gemma3.GemmaConfig, kw_only=True):
    num_hidden_layers: Size = 30
    sliding_window: int | None = 512
    rope_parameters: Rope = Rope(full_attention=Rope("proportional", partial_rotary_factor=0.25))
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int | str, Heads] | None = None  # the newer form of those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262_144
    enable_moe_block: bool = False
    num_experts: Count = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        if self.enable_moe_block and not (0 < self.top_k_experts <= self.num_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs moe_intermediate_size, and top_k_experts up to num_experts")

    def layer_type(self, index: int) -> LayerType:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def heads(self, index: int) -> Heads:
        """Where the layer's differ from the model's."""
        if self.per_layer_config is not None:
            return {int(key): heads for key, heads in self.per_layer_config.items()}.get(index, Heads())
        if self.layer_type(index) != FULL:
            return Heads()
        return Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)


def describe(blocks: Blocks[Config]) -> int:
    config, program = blocks.config, blocks.program
    x, width = gemma3.scaled_embedding(blocks), config.hidden_size_per_layer_input
    blocks.takes_inserts = not width  # those inputs come from a token's id, which an inserted row lacks
    inputs = _per_layer_inputs(blocks, x) if width else None
    caches: dict[LayerType, int] = {}  # the last of each kind, which the sharing layers read
    for index in range(config.num_hidden_layers):
        layer, kind, heads = f"model.layers.{index}", config.layer_type(index), config.heads(index)
        shares = index >= config.num_hidden_layers - config.num_kv_shared_layers
        last = index == config.num_hidden_layers - 1
        if shares and kind not in caches:
            raise ValueError(f"num_kv_shared_layers leaves no {kind} layer with keys of its own")
        attention = Attention(
            blocks,
            layer,
            kind,
            head_size=heads.head_dim or 0,
            kv_heads=heads.num_key_value_heads or 0,
            cache=caches[kind] if shares else None,
        )
        caches[kind] = attention.cache
        x = gemma3.add_attention(blocks, x, _attend(blocks, attention, x, shares), attention, layer, last=last)

        inner = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        fed = gemma3.feed_forward(blocks, x, layer, inner)
        if config.enable_moe_block:
            fed = gemma3.add_normed(blocks, _experts(blocks, x, layer), fed, f"{layer}.post_feedforward_layernorm_1")
        x = gemma3.add_normed(blocks, x, fed, f"{layer}.post_feedforward_layernorm")
        if inputs is not None:
            own = program.concat([(inputs, index * width, width)])
            x = _add_input(blocks, x, program.gather_rows(own) if last else own, layer)
        x = program.pointwise(x, float(blocks.parameters.vector(f"{layer}.layer_scalar", 1)[0]))
    return gemma3.capped_logits(blocks, x)


def _attend(blocks: Blocks[Config], attention: Attention, x: int, shares: bool) -> int:
    if shares:
        for unread in ("k_proj", "v_proj", "k_norm"):  # some checkpoints have them all the same
            blocks.parameters.ignore(f"{attention.module}.{unread}.weight")
        return attention.attend(attention.normalize(attention.project(x, "q")[0], "q"), scale=1)
    keys_are_values = blocks.config.attention_k_eq_v and attention.kind == FULL
    q, k, *v = attention.project(x, "qk" if keys_are_values else "qkv")
    values = blocks.program.rms_norm(v[0] if v else k, np.ones(attention.size, np.float32), blocks.config.rms_norm_eps)
    return attention.attend(attention.normalize(q, "q"), attention.normalize(k, "k"), values, scale=1)


def _experts(blocks: Blocks[Config], x: int, layer: str) -> int:
    config, vector = blocks.config, blocks.parameters.vector
    experts = Experts(blocks, config.num_experts, config.top_k_experts, config.moe_intermediate_size)
    scale = vector(f"{layer}.router.scale", config.hidden_size) * np.float32(config.hidden_size**-0.5)
    scores = experts.scores(blocks.program.rms_norm(x, scale, config.rms_norm_eps), f"{layer}.router.proj")
    norm, scales = (
        f"{layer}.pre_feedforward_layernorm_2",
        vector(f"{layer}.router.per_expert_scale", config.num_experts),
    )
    mixed = experts.mix(blocks.norm(x, norm), scores, f"{layer}.experts", norm, scales=scales)
    return blocks.norm(mixed, f"{layer}.post_feedforward_layernorm_2")


def _per_layer_inputs(blocks: Blocks[Config], x: int) -> int:
    """Those of all layers, side by side."""
    config, program, linear = blocks.config, blocks.program, blocks.parameters.linear
    hidden, width = config.hidden_size, config.hidden_size_per_layer_input
    total = config.num_hidden_layers * width
    (projected,) = program.linear(x, [linear("model.per_layer_model_projection", total, hidden)])
    normed = blocks.norm(program.pointwise(projected, hidden**-0.5), "model.per_layer_projection_norm", width)
    table = linear("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, total, role="embedding")
    return program.pointwise(program.pointwise(program.embed(table), width**0.5, plus=normed), 0.5**0.5)


def _add_input(blocks: Blocks[Config], x: int, own: int, layer: str) -> int:
    program, linear = blocks.program, blocks.parameters.linear
    hidden, width = blocks.config.hidden_size, blocks.config.hidden_size_per_layer_input
    (gate,) = program.linear(x, [linear(f"{layer}.per_layer_input_gate", width, hidden)])
    gated = program.pointwise(gate, activation="gelu", times=own)
    (update,) = program.linear(gated, [linear(f"{layer}.per_layer_projection", hidden, width)])
    return gemma3.add_normed(blocks, x, update, f"{layer}.post_per_layer_input_norm")
