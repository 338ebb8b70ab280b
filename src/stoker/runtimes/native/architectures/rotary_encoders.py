"""nomic-bert has norms after attention and the MLP, ModernBERT has them before, and EmbeddingGemma has both."""

import math
from functools import partial

import numpy as np

from stoker.models.families.rotary_encoders import EmbeddingGemmaConfig, ModernBertConfig, NomicBertConfig
from stoker.portable_math import rsqrt
from stoker.runtimes.native.layers.text_encoder import TextEncoderBuilder


def build_nomic_bert(model: TextEncoderBuilder[NomicBertConfig]) -> int:
    config = model.config
    first_type = model.token_types(config.type_vocab_size)[:1]
    x = model.embedding("embeddings.word_embeddings", lambda text: np.repeat(first_type, len(text.tokens), axis=0))
    x = model.norm(x, "emb_ln")
    for index in range(config.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        q, k, v = model.project_fused(x, f"{layer}.attn.Wqkv")
        x = model.add_output(x, model.rotary_attention(index, q, k, v), f"{layer}.attn.out_proj")
        x = model.norm(x, f"{layer}.norm1")
        shape = config.intermediate_size, config.hidden_size
        gate, up = (model.params.linear(f"{layer}.mlp.{name}", *shape) for name in ("fc12", "fc11"))
        x = model.graph.add_linear(x, *model.gated_mlp(x, gate, up, f"{layer}.mlp.fc2", config.hidden_act))
        x = model.norm(x, f"{layer}.norm2")
    return x


def build_modernbert(model: TextEncoderBuilder[ModernBertConfig]) -> int:
    config = model.config
    norm = partial(model.norm, has_bias=config.norm_bias)
    x = norm(model.embedding("embeddings.tok_embeddings"), "embeddings.norm")
    for index in range(config.num_hidden_layers):
        layer = f"layers.{index}"
        q, k, v = model.project_fused(norm(x, f"{layer}.attn_norm") if index else x, f"{layer}.attn.Wqkv")
        x = model.add_output(x, model.rotary_attention(index, q, k, v), f"{layer}.attn.Wo")
        gate, up = model.params.fused(f"{layer}.mlp.Wi", [(config.intermediate_size, "other")] * 2, config.hidden_size)
        normed = norm(x, f"{layer}.mlp_norm")
        x = model.graph.add_linear(x, *model.gated_mlp(normed, gate, up, f"{layer}.mlp.Wo", config.hidden_activation))
    return norm(x, "final_norm")


def build_embedding_gemma(model: TextEncoderBuilder[EmbeddingGemmaConfig]) -> int:
    config, graph, linear = model.config, model.graph, model.params.linear
    hidden, size = config.hidden_size, config.head_size
    q_width, kv_width = config.num_attention_heads * size, config.num_key_value_heads * size

    def norm(x: int, module: str, width: int = hidden) -> int:
        return graph.rms_norm(x, model.params.norm_weight(module, width), config.rms_norm_eps)

    x = graph.pointwise(model.embedding("embed_tokens"), math.sqrt(hidden))
    for index in range(config.num_hidden_layers):
        layer, attention = f"layers.{index}", f"layers.{index}.self_attn"
        matrices = [linear(f"{attention}.q_proj", q_width, hidden), linear(f"{attention}.k_proj", kv_width, hidden)]
        matrices.append(linear(f"{attention}.v_proj", kv_width, hidden, role="encoder_value"))
        q, k, v = graph.linear(norm(x, f"{layer}.input_layernorm"), matrices)
        q, k = norm(q, f"{attention}.q_norm", size), norm(k, f"{attention}.k_norm", size)
        attended = model.rotary_attention(index, q, k, v, rsqrt(config.query_pre_attn_scalar))
        (update,) = graph.linear(attended, [linear(f"{attention}.o_proj", hidden, q_width)])
        x = graph.pointwise(norm(update, f"{layer}.post_attention_layernorm"), plus=x)

        gate, up = (linear(f"{layer}.mlp.{name}_proj", config.intermediate_size, hidden) for name in ("gate", "up"))
        normed = norm(x, f"{layer}.pre_feedforward_layernorm")
        activated, down = model.gated_mlp(normed, gate, up, f"{layer}.mlp.down_proj", config.hidden_activation)
        (update,) = graph.linear(activated, [down])
        x = graph.pointwise(norm(update, f"{layer}.post_feedforward_layernorm"), plus=x)
    return norm(x, "norm")
