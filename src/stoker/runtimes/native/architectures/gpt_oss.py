"""gpt-oss is Llama with attention sinks, and with experts that have biases."""

from stoker.models.families.gpt_oss import GptOssConfig
from stoker.runtimes.native.layers.builder import Attention, ModelBuilder
from stoker.runtimes.native.layers.experts import mix_experts
from stoker.runtimes.native.weights.parameters import ExpertLayout

_LAYOUT = ExpertLayout(interleaved=True, transposed=True, bias=True)


def build(model: ModelBuilder[GptOssConfig]) -> int:
    x = model.embedding()
    for index in range(model.config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(model, layer, index)
        sinks = model.params.array(f"{attention.module}.sinks", model.config.num_attention_heads)
        attended = attention.attend(*attention.project(x), sinks=sinks)
        x = model.add_output(x, attended, attention.output(), last=attention.gathers_rows)
        x = model.graph.pointwise(_experts(model, x, layer), plus=x)
    return model.logits(model.norm(x, "model.norm"))


def _experts(model: ModelBuilder[GptOssConfig], x: int, layer: str) -> int:
    config, norm = model.config, f"{layer}.post_attention_layernorm"
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size
    experts = model.params.experts(f"{layer}.mlp.experts", *shape, norm=norm, layout=_LAYOUT)
    normed, top_k = model.norm(x, norm), config.num_experts_per_tok
    return mix_experts(model, normed, f"{layer}.mlp.router", experts, top_k, activation="clamped_swiglu")
