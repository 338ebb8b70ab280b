"""Qwen2 to Qwen3.6. From Qwen3-Next on, most layers are recurrent, and there may be an MTP head."""

from collections.abc import Container
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from stoker.models.families.config import FULL, LINEAR, SLIDING, CacheSpec, DecoderConfig, LayerType, RecurrentSpec
from stoker.models.families.numbers import Count, Fraction, HeadSize, Size
from stoker.models.families.record import Family, GgufMetadata, GgufNames
from stoker.models.families.vision.qwen import Qwen35MultimodalConfig


class DualChunks(Struct):
    chunk_size: Size
    local_size: Count


class Qwen2Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: Count = 28
    dual_chunk_attention_config: DualChunks | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.use_sliding_window:
            self.sliding_window = None
        if chunks := self.dual_chunk_attention_config:  # only the first chunk has ordinary attention
            first = chunks.chunk_size - chunks.local_size
            if first < 1 or self.rope(FULL).kind != "default":
                raise ValueError("dual_chunk_attention_config needs a first chunk, and no RoPE scaling")
            self.max_position_embeddings = min(self.max_position_embeddings, first)

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window and index >= self.max_window_layers else FULL


class Qwen2MoeConfig(Qwen2Config, kw_only=True):
    num_key_value_heads: Size | None = 16
    num_experts: Size = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Size = 5632
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[Count, ...] = ()

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window and index % 2 == 0 and index < self.max_window_layers else FULL


def _read_qwen2_moe_keys(gguf: GgufMetadata) -> None:
    top_k, inner = gguf.take("expert_used_count", int), gguf.config.get("intermediate_size")
    inner = inner if isinstance(inner, int) else 0  # The first files give no other size.
    gguf.config |= {
        "num_experts": gguf.take("expert_count", int),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": gguf.take("expert_feed_forward_length", int, inner // max(top_k, 1)),
        "shared_expert_intermediate_size": gguf.take("expert_shared_feed_forward_length", int, inner),
    }


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Size | None = 128


class Qwen3MoeConfig(Qwen2Config, kw_only=True):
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
        self.max_window_layers = 0  # this family ignores the key
        self.num_experts = self.num_local_experts or self.num_experts


def read_moe_keys(gguf: GgufMetadata) -> None:
    gguf.config |= {
        "num_experts": gguf.take("expert_count", int),
        "num_experts_per_tok": gguf.take("expert_used_count", int),
        "moe_intermediate_size": gguf.take("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


class Qwen35Config(DecoderConfig, kw_only=True):
    supported_layer_types = (FULL, LINEAR)
    supports_partial_rope = True
    norm_offset = 1
    # Whether GGUF files reorder the value heads, so that head h uses key head h % linear_num_key_heads.
    gguf_tiles_heads: ClassVar[bool] = True

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: Fraction = 0.25
    full_attention_interval: Size = 4
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    linear_conv_kernel_dim: Literal[1, 2, 3, 4] = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: Annotated[int, Meta(ge=32, le=512, multiple_of=32)] = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Annotated[int, Meta(ge=1, le=1024)] = 32
    mtp_num_hidden_layers: Literal[0, 1] = 1
    mtp_use_dedicated_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        if not self.attn_output_gate or self.mtp_use_dedicated_embeddings:
            raise ValueError("attn_output_gate must be true, and mtp_use_dedicated_embeddings false")

    def default_layer_type(self, index: int) -> LayerType:
        return LINEAR if (index + 1) % self.full_attention_interval else FULL

    def layer_type(self, index: int) -> LayerType:
        return FULL if index == self.num_hidden_layers else super().layer_type(index)  # the MTP head

    def cache_spec(self, index: int, context: int) -> CacheSpec:
        if self.layer_type(index) != LINEAR:
            return self.kv_spec(index, context)
        return RecurrentSpec(
            self.linear_num_key_heads, self.linear_key_head_dim, self.linear_num_value_heads, self.linear_value_head_dim
        )

    def loads_mtp(self, speculate: str, tensor_names: Container[str]) -> bool:
        return speculate in self.mtp_modes and "mtp.fc.weight" in tensor_names


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    intermediate_size: Size = 1  # no layer is dense
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512


class Qwen3NextConfig(Qwen35MoeConfig, kw_only=True):
    gguf_tiles_heads = False

    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[Count, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.norm_topk_prob or self.mlp_only_layers:
            raise ValueError("norm_topk_prob must be true, and mlp_only_layers empty")


def _read_qwen35_keys(gguf: GgufMetadata) -> None:
    mtp_layers = gguf.take("nextn_predict_layers", int, 0)
    gguf.layers -= mtp_layers
    gguf.keys.pop("rope.dimension_sections", None)  # for text, all sections have the same position
    linear = gguf.layer_flags("attention.recurrent_layers", gguf.take("full_attention_interval", int, 4))
    value_heads = gguf.take("ssm.time_step_rank", int)
    gguf.config |= {
        "num_hidden_layers": gguf.layers,
        "mtp_num_hidden_layers": mtp_layers,
        "layer_types": [LINEAR if flag else FULL for flag in linear],
        "linear_conv_kernel_dim": gguf.take("ssm.conv_kernel", int),
        "linear_key_head_dim": gguf.take("ssm.state_size", int),
        "linear_num_key_heads": gguf.take("ssm.group_count", int),
        "linear_value_head_dim": gguf.take("ssm.inner_size", int) // max(value_heads, 1),
        "linear_num_value_heads": value_heads,
    }
    gguf.rope.setdefault("partial_rotary_factor", 1.0)


def _read_qwen35_moe_keys(gguf: GgufMetadata) -> None:
    _read_qwen35_keys(gguf)
    read_moe_keys(gguf)
    gguf.config["shared_expert_intermediate_size"] = gguf.take("expert_shared_feed_forward_length", int)


def _stacked_tensors(config: dict[str, Any]) -> dict[str, tuple[str, str, int]]:
    heads = config["linear_num_value_heads"]
    return {
        "attn_qkv_gate.weight": ("attn_qkv", "attn_gate", heads * config["linear_value_head_dim"]),
        "ssm_beta_alpha.weight": ("ssm_beta", "ssm_alpha", heads),
    }


_SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{kind}_shexp": f"mlp.shared_expert.{kind}_proj" for kind in ("gate", "up", "down")},
}
_TENSORS = _SHARED_EXPERT | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_QWEN2_MOE_GGUF = GgufNames("qwen2moe", _read_qwen2_moe_keys, _SHARED_EXPERT)
_GGUF = GgufNames("qwen35", _read_qwen35_keys, _TENSORS, stacked_tensors=_stacked_tensors)
_MOE_GGUF = GgufNames("qwen35moe", _read_qwen35_moe_keys, _TENSORS, stacked_tensors=_stacked_tensors)
_NEXT_GGUF = GgufNames("qwen3next", _read_qwen35_moe_keys, _TENSORS)
FAMILIES = {
    "qwen2": Family(Qwen2Config, "llama:build", GgufNames("qwen2")),
    "qwen2_moe": Family(Qwen2MoeConfig, "qwen:build_qwen2_moe", _QWEN2_MOE_GGUF),
    "qwen3": Family(Qwen3Config, "qwen:build_qwen3", GgufNames("qwen3")),
    "qwen3_moe": Family(Qwen3MoeConfig, "qwen:build_qwen3_moe", GgufNames("qwen3moe", read_moe_keys)),
    "qwen3_next": Family(Qwen3NextConfig, "qwen:build_qwen35_moe", _NEXT_GGUF),
    "qwen3_5_text": Family(Qwen35Config, "qwen:build_qwen35", _GGUF, multimodal={"qwen3_5": Qwen35MultimodalConfig}),
    "qwen3_5_moe_text": Family(
        Qwen35MoeConfig, "qwen:build_qwen35_moe", _MOE_GGUF, multimodal={"qwen3_5_moe": Qwen35MultimodalConfig}
    ),
}
