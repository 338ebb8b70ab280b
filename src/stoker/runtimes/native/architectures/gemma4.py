"""Gemma 4's graph: Gemma 3's, with optional shared KV, per-layer embeddings and experts."""

import numpy as np

from stoker.models.families.config import FULL
from stoker.models.families.gemma import Gemma4Config
from stoker.runtimes.native.architectures import gemma3
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.mlp import Experts


def build(builder: ModelBuilder[Gemma4Config]) -> int:
    config, program = builder.config, builder.program
    x = builder.embedding(config.hidden_size**0.5)
    width = config.hidden_size_per_layer_input
    builder.takes_input_embeds = not width  # per-layer embeddings need token ids
    inputs = _per_layer_inputs(builder, x) if width else None
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        last = index == config.num_hidden_layers - 1
        attention = Attention(builder, layer, index)
        shares_kv = attention.spec.shared_from is not None
        x = gemma3.add_attention(builder, x, _attend(builder, attention, x, shares_kv), attention, layer, last=last)

        inner = config.intermediate_size * (2 if shares_kv and config.use_double_wide_mlp else 1)
        update = gemma3.mlp(builder, x, layer, inner)
        if config.enable_moe_block:
            update = gemma3.add_normed(
                builder, _experts(builder, x, layer), update, f"{layer}.post_feedforward_layernorm_1"
            )
        x = gemma3.add_normed(builder, x, update, f"{layer}.post_feedforward_layernorm")
        if inputs is not None:
            layer_input = program.concat([(inputs, index * width, width)])
            x = _add_input(builder, x, program.gather_rows(layer_input) if last else layer_input, layer)
        x = program.pointwise(x, float(builder.parameters.array(f"{layer}.layer_scalar", 1)[0]))
    return gemma3.capped_logits(builder, x)


def _attend(builder: ModelBuilder[Gemma4Config], attention: Attention, x: int, shares_kv: bool) -> int:
    if shares_kv:
        for unread in ("k_proj", "v_proj", "k_norm"):  # some checkpoints store them anyway
            builder.parameters.ignore(f"{attention.module}.{unread}.weight")
        return attention.attend(attention.normalize(attention.project(x, "q")[0], "q"), scale=1)
    keys_are_values = builder.config.attention_k_eq_v and attention.kind == FULL
    q, k, *v = attention.project(x, "qk" if keys_are_values else "qkv")
    values = builder.program.rms_norm(
        v[0] if v else k, np.ones(attention.head_size, np.float32), builder.config.rms_norm_eps
    )
    return attention.attend(attention.normalize(q, "q"), attention.normalize(k, "k"), values, scale=1)


def _experts(builder: ModelBuilder[Gemma4Config], x: int, layer: str) -> int:
    config, array = builder.config, builder.parameters.array
    experts = Experts(builder, config.num_experts, config.top_k_experts, config.moe_intermediate_size)
    scale = array(f"{layer}.router.scale", config.hidden_size) * np.float32(config.hidden_size**-0.5)
    scores = experts.scores(builder.program.rms_norm(x, scale, config.rms_norm_eps), f"{layer}.router.proj")
    norm = f"{layer}.pre_feedforward_layernorm_2"
    scales = array(f"{layer}.router.per_expert_scale", config.num_experts)
    mixed = experts.apply(builder.norm(x, norm), scores, f"{layer}.experts", norm, scales=scales)
    return builder.norm(mixed, f"{layer}.post_feedforward_layernorm_2")


def _per_layer_inputs(builder: ModelBuilder[Gemma4Config], x: int) -> int:
    """Returns the per-layer embeddings of all layers, concatenated."""
    config, program, linear = builder.config, builder.program, builder.parameters.linear
    hidden, width = config.hidden_size, config.hidden_size_per_layer_input
    total = config.num_hidden_layers * width
    (projected,) = program.linear(x, [linear("model.per_layer_model_projection", total, hidden)])
    normed = builder.norm(program.pointwise(projected, hidden**-0.5), "model.per_layer_projection_norm", width)
    table = linear("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, total, role="embedding")
    return program.pointwise(program.pointwise(program.embed(table), width**0.5, plus=normed), 0.5**0.5)


def _add_input(builder: ModelBuilder[Gemma4Config], x: int, layer_input: int, layer: str) -> int:
    program, linear = builder.program, builder.parameters.linear
    hidden, width = builder.config.hidden_size, builder.config.hidden_size_per_layer_input
    (gate,) = program.linear(x, [linear(f"{layer}.per_layer_input_gate", width, hidden)])
    gated = program.pointwise(gate, activation="gelu", times=layer_input)
    (update,) = program.linear(gated, [linear(f"{layer}.per_layer_projection", hidden, width)])
    return gemma3.add_normed(builder, x, update, f"{layer}.post_per_layer_input_norm")
