"""Qwen3's graphs: Llama's, with a norm on each query and key head, and optionally a mixture of experts."""

from stoker.models.families.qwen import Qwen3Config, Qwen3MoeConfig
from stoker.runtimes.native.architectures import llama
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.mlp import Experts, add_dense


def build(builder: ModelBuilder[Qwen3Config]) -> int:
    return llama.build(builder, project=Attention.project_and_normalize)


def build_moe(builder: ModelBuilder[Qwen3MoeConfig]) -> int:
    return llama.build(builder, project=Attention.project_and_normalize, add_mlp=_add_mlp)


def _add_mlp(builder: ModelBuilder[Qwen3MoeConfig], x: int, layer: str) -> int:
    config = builder.config
    index = int(layer.rpartition(".")[2])
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return add_dense(builder, x, layer)
    experts = Experts(builder, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    norm = f"{layer}.post_attention_layernorm"
    normed = builder.norm(x, norm)
    scores = experts.scores(normed, f"{layer}.mlp.gate")
    mixed = experts.apply(normed, scores, f"{layer}.mlp.experts", norm, normalize=config.norm_topk_prob)
    return builder.program.pointwise(mixed, plus=x)
