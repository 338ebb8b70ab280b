"""Qwen3's mixtures of experts."""

from stoker.models.families.config import FULL, SLIDING, Count, LayerType, Size
from stoker.runtimes.native.architectures import llama, qwen2
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import Blocks
from stoker.runtimes.native.layers.mlp import Experts, add_dense


class Config(qwen2.Config, kw_only=True):
    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    num_experts: Size = 128
    num_local_experts: Size | None = None  # the newer name
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[Count, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.num_experts = self.num_local_experts or self.num_experts
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than num_experts")

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window else FULL


def describe(blocks: Blocks[Config]) -> int:
    return llama.describe(blocks, project=Attention.project_and_normalize, add_feed_forward=_add_feed_forward)


def _add_feed_forward(blocks: Blocks[Config], x: int, layer: str) -> int:
    config, index = blocks.config, int(layer.rpartition(".")[2])
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return add_dense(blocks, x, layer)
    experts = Experts(blocks, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    normed = blocks.norm(x, norm := f"{layer}.post_attention_layernorm")
    scores = experts.scores(normed, f"{layer}.mlp.gate")
    mixed = experts.mix(normed, scores, f"{layer}.mlp.experts", norm, normalize=config.norm_topk_prob)
    return blocks.program.pointwise(mixed, plus=x)
