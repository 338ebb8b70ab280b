"""Gemma has norms both before and after attention and the MLP. Gemma 4 adds shared KV and per-layer embeddings."""

import math
from collections.abc import Callable

import numpy as np

from stoker.models.families.config import FULL, DecoderConfig
from stoker.models.families.gemma import Gemma2Config, Gemma3Config, Gemma4AssistantConfig, Gemma4Config, GemmaConfig
from stoker.portable_math import rsqrt
from stoker.runtimes.native.layers.builder import Attention, ModelBuilder


def build_gemma2(model: ModelBuilder[Gemma2Config]) -> int:
    return build_gemma3(model, Attention.project)


def build_gemma3(
    model: ModelBuilder[Gemma3Config], project: Callable[[Attention, int], list[int]] = Attention.project_and_normalize
) -> int:
    config = model.config
    scale, softcap = rsqrt(config.query_pre_attn_scalar), config.attn_logit_softcapping or 0
    x = model.embedding(math.sqrt(config.hidden_size))
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(model, layer, index)
        attended = attention.attend(*project(attention, x), scale=scale, softcap=softcap)
        x = _add_attention(model, x, attended, attention)
        update = _mlp(model, x, layer, config.intermediate_size)
        x = _add_normed(model, x, update, f"{layer}.post_feedforward_layernorm")
    return _capped_logits(model, x)


def _add_normed(model: ModelBuilder[GemmaConfig], x: int, update: int, norm: str) -> int:
    return model.graph.pointwise(model.norm(update, norm), plus=x)


def _add_attention(model: ModelBuilder[GemmaConfig], x: int, attended: int, attention: Attention) -> int:
    if attention.gathers_rows:
        x, attended = model.graph.gather_rows(x), model.graph.gather_rows(attended)
    (update,) = model.graph.linear(attended, [attention.output()])
    return _add_normed(model, x, update, f"{attention.layer}.post_attention_layernorm")


def _mlp(model: ModelBuilder[GemmaConfig], x: int, layer: str, inner: int) -> int:
    norm = f"{layer}.pre_feedforward_layernorm"
    activated, down = model.gated_mlp(model.norm(x, norm), f"{layer}.mlp", inner, norm)
    return model.graph.linear(activated, [down])[0]


def _capped_logits(model: ModelBuilder[GemmaConfig], x: int) -> int:
    logits = model.logits(model.norm(x, "model.norm"))
    cap = model.config.final_logit_softcapping
    return model.graph.pointwise(logits, 1 / cap, "tanh", cap) if cap else logits


def build_gemma4(model: ModelBuilder[Gemma4Config]) -> int:
    config, graph = model.config, model.graph
    x = model.embedding(math.sqrt(config.hidden_size))
    width = config.hidden_size_per_layer_input
    model.takes_input_embeds = not width  # per-layer embeddings need token ids
    inputs = _per_layer_inputs(model, x) if width else None
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(model, layer, index)
        x = _add_attention(model, x, _attend(model, attention, x), attention)

        inner = config.intermediate_size * (2 if attention.shares_kv and config.use_double_wide_mlp else 1)
        update = _mlp(model, x, layer, inner)
        if config.enable_moe_block:
            update = _add_normed(model, _experts(model, x, layer), update, f"{layer}.post_feedforward_layernorm_1")
        x = _add_normed(model, x, update, f"{layer}.post_feedforward_layernorm")
        if inputs is not None:
            layer_input = graph.concat([(inputs, index * width, width)])
            x = _add_input(model, x, graph.gather_rows(layer_input) if attention.gathers_rows else layer_input, layer)
        x = _scaled(model, x, layer)
    return _capped_logits(model, x)


def _scaled(model: ModelBuilder[Gemma4Config], x: int, layer: str) -> int:
    return model.graph.pointwise(x, float(model.params.array(f"{layer}.layer_scalar", 1)[0]))


def add_assistant(model: ModelBuilder[DecoderConfig], config: Gemma4AssistantConfig) -> None:
    """Adds Gemma 4's MTP head. From a token and the hidden state before it, it gives logits and a hidden state."""
    if not isinstance(model.config, Gemma4Config):
        raise ValueError("it is the MTP head of a Gemma 4 model")
    graph, params, width, wide = model.graph, model.params, config.hidden_size, model.config.hidden_size
    model.begin_section()
    head = ModelBuilder(config, params, graph, model.context, model.options, model.kv_bits)
    # Each of its layers reads the cache of the model's last layer of the same type.
    caches = {model.config.layer_type(index): cache for index, cache in model.caches.items()}
    token, previous = model.embed_tokens(math.sqrt(wide)), graph.input_embeds(graph.zeros(wide))
    x = head.linear(graph.concat([(token, 0, wide), (previous, 0, wide)]), "mtp.pre_projection", width, 2 * wide)
    for index in range(config.num_hidden_layers):
        layer, kind = f"mtp.model.layers.{index}", config.layer_type(index)
        if kind not in caches or caches[kind].head_size != config.kv_spec(index, model.context).head_size:
            raise ValueError(f"the model has no {kind} layer with the same head size")
        head.caches[index] = caches[kind]
        attention = Attention(head, layer, index, gathers_last=False)
        x = _add_attention(head, x, _attend(head, attention, x), attention)
        x = _add_normed(head, x, _mlp(head, x, layer, config.intermediate_size), f"{layer}.post_feedforward_layernorm")
        x = _scaled(head, x, layer)
    normed = head.norm(x, "mtp.model.norm")
    model.mtp_hidden = head.linear(normed, "mtp.post_projection", wide, width)
    # Its centroids only say which logits are worth computing. As in llama.cpp, all are computed.
    params.ignore_module("mtp.masked_embedding")
    params.ignore_module("mtp.model.embed_tokens")
    output = "mtp.lm_head" if "mtp.lm_head.weight" in params.tensors else "mtp.model.embed_tokens"
    model.mtp_logits = head.linear(normed, output, config.vocab_size, width, "head")


def _attend(model: ModelBuilder[Gemma4Config], attention: Attention, x: int) -> int:
    causal = attention.kind == FULL  # Only the sliding layers see an image in both directions.
    if attention.shares_kv:
        for unread in ("k_proj", "v_proj", "k_norm"):  # some checkpoints store them anyway
            model.params.ignore(f"{attention.module}.{unread}.weight")
        return attention.attend(attention.normalize(attention.project(x, "q")[0], "q"), scale=1, causal=causal)
    keys_are_values = model.config.attention_k_eq_v and attention.kind == FULL
    q, k, *v = attention.project(x, "qk" if keys_are_values else "qkv")
    ones = np.ones(attention.head_size, np.float32)
    values = model.graph.rms_norm(v[0] if v else k, ones, model.config.rms_norm_eps)
    return attention.attend(attention.normalize(q, "q"), attention.normalize(k, "k"), values, scale=1, causal=causal)


def _experts(model: ModelBuilder[Gemma4Config], x: int, layer: str) -> int:
    config, graph, params = model.config, model.graph, model.params
    count, hidden = config.num_experts, config.hidden_size
    scale = params.array(f"{layer}.router.scale", hidden) * np.float32(rsqrt(hidden))
    normed = graph.rms_norm(x, scale, config.rms_norm_eps)
    scores = model.linear(normed, f"{layer}.router.proj", count, hidden, "router")
    norm = f"{layer}.pre_feedforward_layernorm_2"
    scales = params.array(f"{layer}.router.per_expert_scale", count)
    experts = params.experts(f"{layer}.experts", count, hidden, config.moe_intermediate_size, norm=norm)
    routing = graph.route(scores, config.top_k_experts, scales)
    mixed = graph.experts(model.norm(x, norm), routing, experts, "gelu")
    return model.norm(mixed, f"{layer}.post_feedforward_layernorm_2")


def _per_layer_inputs(model: ModelBuilder[Gemma4Config], x: int) -> int:
    config, graph = model.config, model.graph
    hidden, width = config.hidden_size, config.hidden_size_per_layer_input
    total = config.num_hidden_layers * width
    projected = model.linear(x, "model.per_layer_model_projection", total, hidden)
    normed = model.norm(graph.pointwise(projected, rsqrt(hidden)), "model.per_layer_projection_norm", width)
    rows = config.vocab_size_per_layer_input
    table = model.params.linear("model.embed_tokens_per_layer", rows, total, role="embedding")
    return graph.pointwise(graph.pointwise(graph.embed(table), math.sqrt(width), plus=normed), math.sqrt(0.5))


def _add_input(model: ModelBuilder[Gemma4Config], x: int, layer_input: int, layer: str) -> int:
    hidden, width = model.config.hidden_size, model.config.hidden_size_per_layer_input
    gate = model.linear(x, f"{layer}.per_layer_input_gate", width, hidden)
    activated = model.graph.pointwise(gate, activation="gelu", times=layer_input)
    update = model.linear(activated, f"{layer}.per_layer_projection", hidden, width)
    return _add_normed(model, x, update, f"{layer}.post_per_layer_input_norm")
