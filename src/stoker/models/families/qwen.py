"""Qwen2, Qwen2.5 and Qwen3. Their later layers may use a sliding window."""

from msgspec import Struct

from stoker.models.families.config import (
    FULL,
    SLIDING,
    Count,
    DecoderConfig,
    LayerType,
    Size,
)
from stoker.models.families.gguf import GgufMetadata
from stoker.models.families.record import Family, GgufNames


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
        self.num_experts = self.num_local_experts or self.num_experts
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than num_experts")

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window else FULL


def read_moe_keys(file: GgufMetadata) -> None:
    file.config |= {
        "num_experts": file.take("expert_count", int),
        "num_experts_per_tok": file.take("expert_used_count", int),
        "moe_intermediate_size": file.take("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


FAMILIES = {
    "qwen2": Family(Qwen2Config, "llama:build", GgufNames("qwen2")),
    "qwen3": Family(Qwen3Config, "qwen3:build", GgufNames("qwen3")),
    "qwen3_moe": Family(Qwen3MoeConfig, "qwen3:build_moe", GgufNames("qwen3moe", read_moe_keys)),
}
