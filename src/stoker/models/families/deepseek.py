"""DeepSeek V2 and V3, and GLM-4.7-Flash. They have latent attention, and routed experts beside shared ones."""

from collections.abc import Container
from typing import ClassVar, Literal

from stoker.models.families.config import FULL, DecoderConfig, KVSpec
from stoker.models.families.numbers import Count, HeadSize, Positive, Size
from stoker.models.families.record import Family, GgufMetadata, GgufNames


class DeepseekConfig(DecoderConfig, kw_only=True):
    supported_layer_types = (FULL,)
    latent_attention = True
    mtp_modes = ("mtp",)  # The head needs a state slot, with which cached prefixes resume only at snapshots.
    sigmoid_scores: ClassVar[bool] = True

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: HeadSize = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    latent_norm_eps: Positive = 1e-6  # Unlike llama.cpp, transformers does not use rms_norm_eps for the latents.
    first_k_dense_replace: Count = 3
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1

    def __post_init__(self) -> None:
        if self.head_size % 32 or self.head_size > 576:
            raise ValueError("kv_lora_rank and qk_rope_head_dim must add up to a multiple of 32, at most 576")
        super().__post_init__()

    @property
    def head_size(self) -> int:
        """The size of the cache's only head: the latent, and then the RoPE key."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    def kv_spec(self, index: int, context: int) -> KVSpec:
        return KVSpec(1, self.head_size, latent=True)

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def mtp_layer(self, tensor_names: Container[str]) -> str:
        """Returns the name of the first MTP layer, if one is stored."""
        names = ("mtp.layers.0", f"model.layers.{self.num_hidden_layers}")
        return next((name for name in names if f"{name}.eh_proj.weight" in tensor_names), "")

    def loads_mtp(self, speculate: str, tensor_names: Container[str]) -> bool:
        return speculate in self.mtp_modes and bool(self.mtp_layer(tensor_names))


class DeepseekV2Config(DeepseekConfig, kw_only=True):
    sigmoid_scores = False

    first_k_dense_replace: Count = 0
    moe_intermediate_size: Size = 1407
    n_routed_experts: Size = 64
    n_shared_experts: Count = 2
    norm_topk_prob: bool = False
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.topk_method == "greedy":
            self.n_group = self.topk_group = 1


class DeepseekV3Config(DeepseekConfig, kw_only=True):
    max_position_embeddings: Size = 4096
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"


class Glm4MoeLiteConfig(DeepseekV3Config, kw_only=True):
    max_position_embeddings: Size = 202_752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    first_k_dense_replace: Count = 1
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    moe_intermediate_size: Size = 1536
    n_routed_experts: Size = 64
    num_experts_per_tok: Size = 4
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.8

    def is_dense(self, index: int) -> bool:
        types = self.mlp_layer_types
        return types[index] == "dense" if index < len(types) else super().is_dense(index)


def _read_keys(gguf: GgufMetadata) -> None:
    take, config, rotary = gguf.take, gguf.config, gguf.rotary_size
    gguf.rope.pop("partial_rotary_factor", None)
    rank, key_size, value_size = take("attention.kv_lora_rank", int), config.pop("head_dim"), gguf.value_size
    if "attention.key_length_mla" in gguf.keys:
        # Newer files also give the cache's sizes: llama.cpp's under the common keys, and Ollama's under these.
        others = take("attention.key_length_mla", int), take("attention.value_length_mla", int)
        if (key_size, value_size) == (rank + rotary, rank):
            key_size, value_size = others
        elif others != (rank + rotary, rank):
            raise ValueError("attention.key_length and attention.value_length do not match attention.kv_lora_rank")
    if multiplier := take("rope.scaling.yarn_log_multiplier", float, 0.0):
        gguf.rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    # GLM's files name no function, but only sigmoid scores have a selection bias.
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in gguf.tensors)
    if (function := take("expert_gating_func", int, 0) or 1 + has_bias) not in (1, 2):
        raise ValueError(f"expert_gating_func is {function}, but only softmax (1) and sigmoid (2) are supported")
    config |= {
        "model_type": "deepseek_v2" if function == 1 else "deepseek_v3",
        "num_hidden_layers": gguf.layers - take("nextn_predict_layers", int, 0),
        "q_lora_rank": take("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": key_size - rotary,
        "qk_rope_head_dim": rotary,
        "v_head_dim": value_size,
        "latent_norm_eps": config.get("rms_norm_eps"),
        "first_k_dense_replace": take("leading_dense_block_count", int, 0),
        "moe_intermediate_size": take("expert_feed_forward_length", int),
        "n_routed_experts": take("expert_count", int),
        "n_shared_experts": take("expert_shared_count", int),
        "num_experts_per_tok": take("expert_used_count", int),
        "topk_method": "group_limited_greedy",
        "n_group": take("expert_group_count", int, 0) or 1,
        "topk_group": take("expert_group_used_count", int, 0) or 1,
        "norm_topk_prob": take("expert_weights_norm", bool, False),
        "routed_scaling_factor": take("expert_weights_scale", float, 0.0) or 1,
    }


_TENSORS = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{kind}_shexp": f"mlp.shared_experts.{kind}_proj" for kind in ("gate", "up", "down")},
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("norm", "head")},
}
_OLLAMA_GLM = {"glm4moelite": {"tokenizer.ggml.pre": "glm4"}}
_GGUF = GgufNames("deepseek2", _read_keys, _TENSORS, aliases=_OLLAMA_GLM, own_value_size=True)
FAMILIES = {
    "deepseek_v2": Family(DeepseekV2Config, "deepseek:build", _GGUF),
    "deepseek_v3": Family(DeepseekV3Config, "deepseek:build", _GGUF),
    "glm4_moe_lite": Family(Glm4MoeLiteConfig, "deepseek:build"),  # its GGUF files are read as DeepSeek V3's
}
