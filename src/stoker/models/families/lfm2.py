"""LFM2 and LFM2.5, in most of whose layers a short gated convolution replaces attention."""

from typing import Annotated, Literal

from msgspec import Meta

from stoker.models.families.config import CONV, FULL, CacheSpec, ConvolutionSpec, DecoderConfig, LayerType
from stoker.models.families.numbers import Count, Positive, Size, Theta
from stoker.models.families.record import Family, GgufMetadata, GgufNames


class Lfm2Config(DecoderConfig, kw_only=True):
    supported_layer_types = (FULL, CONV)
    final_norm = "model.embedding_norm"

    intermediate_size: Size = 12_288
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128_000
    rope_theta: Theta = 1_000_000
    norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    conv_L_cache: Literal[1, 2, 3, 4] = 3  # noqa: N815
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Annotated[float, Meta(gt=0, le=1024)] = 1
    block_multiple_of: Size = 256
    # These are older names or forms.
    tie_embedding: bool | None = None
    block_ff_dim: Size | None = None
    full_attn_idxs: frozenset[Count] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rms_norm_eps = self.norm_eps
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding

    @property
    def mlp_size(self) -> int:
        size = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return size
        size = int(2 * size // 3 * self.block_ffn_dim_multiplier)
        return size + -size % self.block_multiple_of

    def default_layer_type(self, index: int) -> LayerType:
        return FULL if self.full_attn_idxs is None or index in self.full_attn_idxs else CONV

    def cache_spec(self, index: int, context: int) -> CacheSpec:
        return ConvolutionSpec(self.hidden_size) if self.layer_type(index) == CONV else self.kv_spec(index, context)


class Lfm2MoeConfig(Lfm2Config, kw_only=True):
    intermediate_size: Size = 7168
    num_dense_layers: Count = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size


def _read_keys(gguf: GgufMetadata) -> None:
    gguf.config |= {
        "layer_types": gguf.hybrid_layer_types(CONV),
        "conv_L_cache": gguf.take("shortconv.l_cache", int),
        "norm_eps": gguf.config.get("rms_norm_eps"),
        "block_auto_adjust_ff_dim": False,
    }


def _read_moe_keys(gguf: GgufMetadata) -> None:
    _read_keys(gguf)
    gguf.expect("expert_gating_func", 2)  # sigmoid
    gguf.config |= {
        "num_dense_layers": gguf.take("leading_dense_block_count", int, 0),
        "num_experts": gguf.take("expert_count", int),
        "num_experts_per_tok": gguf.take("expert_used_count", int),
        "moe_intermediate_size": gguf.take("expert_feed_forward_length", int),
        "routed_scaling_factor": gguf.take("expert_weights_scale", float, 0.0) or 1,
    }


_MLP = {"gate": "w1", "up": "w3", "down": "w2"}
_TENSORS = {
    "token_embd_norm": Lfm2Config.final_norm,
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
    **{f"ffn_{kind}": f"feed_forward.{name}" for kind, name in _MLP.items()},
    **{f"ffn_{kind}_exps.weight": f"feed_forward.experts.{kind}_proj" for kind in (*_MLP, "gate_up")},
}
FAMILIES = {
    "lfm2": Family(Lfm2Config, "lfm2:build", GgufNames("lfm2", _read_keys, _TENSORS)),
    "lfm2_moe": Family(Lfm2MoeConfig, "lfm2:build", GgufNames("lfm2moe", _read_moe_keys, _TENSORS)),
}
