"""Qwen2-MoE is Llama with routed experts and a gated shared one."""

from stoker.graph.operations import Scoring
from stoker.models.families.qwen2_moe import Qwen2MoeConfig
from stoker.runtimes.native.architectures import llama
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.experts import add_shared_expert, mix_experts


def build(model: ModelBuilder[Qwen2MoeConfig]) -> int:
    return llama.build(model, add_mlp=_add_experts)


def _add_experts(model: ModelBuilder[Qwen2MoeConfig], x: int, layer: str) -> int:
    config, index = model.config, int(layer.rpartition(".")[2])
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return model.add_mlp(x, layer)
    module, norm = f"{layer}.mlp", f"{layer}.post_attention_layernorm"
    shape = config.num_experts, config.hidden_size, config.moe_intermediate_size
    normed, experts = model.norm(x, norm), model.params.experts(f"{module}.experts", *shape, norm=norm)
    scoring = Scoring(normalize=config.norm_topk_prob)
    mixed = mix_experts(model, normed, f"{module}.gate", experts, config.num_experts_per_tok, scoring)
    shared, inner = f"{module}.shared_expert", config.shared_expert_intermediate_size
    mixed = add_shared_expert(model, mixed, normed, shared, inner, norm, gate=f"{shared}_gate")
    return model.graph.pointwise(mixed, plus=x)
