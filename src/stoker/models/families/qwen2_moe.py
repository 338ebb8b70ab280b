"""Qwen1.5-MoE and Qwen2-MoE: Qwen2's attention, with routed experts and a gated shared one."""

from stoker.models.families.config import FULL, SLIDING, LayerType
from stoker.models.families.numbers import Count, Size
from stoker.models.families.qwen import Qwen2Config
from stoker.models.families.record import Family, GgufMetadata, GgufNames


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


def _read_keys(gguf: GgufMetadata) -> None:
    top_k, inner = gguf.take("expert_used_count", int), gguf.config.get("intermediate_size")
    inner = inner if isinstance(inner, int) else 0  # The first files give no other size.
    gguf.config |= {
        "num_experts": gguf.take("expert_count", int),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": gguf.take("expert_feed_forward_length", int, inner // max(top_k, 1)),
        "shared_expert_intermediate_size": gguf.take("expert_shared_feed_forward_length", int, inner),
    }


_TENSORS = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{kind}_shexp": f"mlp.shared_expert.{kind}_proj" for kind in ("gate", "up", "down")},
}
FAMILIES = {"qwen2_moe": Family(Qwen2MoeConfig, "qwen2_moe:build", GgufNames("qwen2moe", _read_keys, _TENSORS))}
