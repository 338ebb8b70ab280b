"""Granite 3 and 4: Llama with four multipliers, and optionally with experts and Mamba-2 layers."""

import math
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from stoker.models.families.config import FULL, LINEAR, CacheSpec, DecoderConfig, LayerType, RecurrentSpec
from stoker.models.families.numbers import Count, HeadSize, Size
from stoker.models.families.record import Family, GgufMetadata, GgufNames

Multiplier = Annotated[float, Meta(ge=1e-9, le=1e9)]

_OLDER_LAYER_TYPES: dict[LayerType, LayerType] = {"attention": FULL, "mamba": LINEAR}
_NO_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])  # transformers 5 writes the last


class GraniteConfig(DecoderConfig, kw_only=True):
    supported_layer_types: ClassVar[tuple[LayerType, ...]] = (FULL,)

    embedding_multiplier: Multiplier = 1
    attention_multiplier: Multiplier | None = 1  # None stands for the usual scale
    residual_multiplier: Multiplier = 1
    logits_scaling: Multiplier = 1  # a divisor
    position_embedding_type: Literal["rope", "nope"] = "rope"
    num_local_experts: Count = 0
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Count = 0

    @property
    def mlp_size(self) -> int:
        """The width of the MLP that every token takes, or 0. With experts, `intermediate_size` is theirs."""
        return self.shared_intermediate_size or (0 if self.num_local_experts else self.intermediate_size)

    def uses_rope(self, index: int) -> bool:
        return self.position_embedding_type == "rope"


class GraniteMoeConfig(GraniteConfig, kw_only=True):
    num_local_experts: Count = 8


class GraniteHybridConfig(GraniteMoeConfig, kw_only=True):
    supported_layer_types = (FULL, LINEAR)

    position_embedding_type: Literal["rope", "nope"] = "nope"
    shared_intermediate_size: Count = 1024
    mamba_n_heads: Annotated[int, Meta(ge=1, le=1024)] = 128
    mamba_n_groups: Literal[1] = 1
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_d_state: HeadSize = 256
    mamba_d_conv: Literal[1, 2, 3, 4] = 4
    mamba_expand: Size = 2
    time_step_limit: list[Any] | None = None

    def __post_init__(self) -> None:
        self.layer_types = self.layer_types and [_OLDER_LAYER_TYPES.get(kind, kind) for kind in self.layer_types]
        super().__post_init__()
        if self.time_step_limit not in _NO_LIMITS:
            raise ValueError("time_step_limit must be from 0 to infinity")

    def default_layer_type(self, index: int) -> LayerType:
        return LINEAR

    def cache_spec(self, index: int, context: int) -> CacheSpec:
        if self.layer_type(index) != LINEAR:
            return self.kv_spec(index, context)
        # It is checked only here, since models without Mamba-2 layers also state a size.
        size = self.mamba_d_head
        if size == "auto":
            size = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        if size % 32 or not 0 < size <= 512:
            raise ValueError(f"mamba_d_head is {size}, but must be a multiple of 32 up to 512")
        return RecurrentSpec(self.mamba_n_groups, self.mamba_d_state, self.mamba_n_heads, size)


def _read_keys(gguf: GgufMetadata) -> None:
    """A Granite 4 without Mamba-2 layers is stored as Granite 3, but keeps the keys that describe them."""
    experts, shared = gguf.take("expert_count", int, 0), gguf.take("expert_shared_feed_forward_length", int, 0)
    gguf.config |= {
        "embedding_multiplier": gguf.take("embedding_scale", float, 0) or 1,
        "attention_multiplier": gguf.take("attention.scale", float, 0) or None,
        "residual_multiplier": gguf.take("residual_scale", float, 0) or 1,
        "logits_scaling": gguf.take("logit_scale", float, 0) or 1,
        # Granite's files use this key to switch RoPE off.
        "position_embedding_type": "rope" if gguf.take("rope.scaling.finetuned", bool, True) else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": gguf.take("expert_used_count", int, 0),
        "shared_intermediate_size": shared if experts else 0,
        "layer_types": gguf.hybrid_layer_types(LINEAR),
    }
    if LINEAR not in gguf.config["layer_types"]:
        for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
            gguf.keys.pop(f"ssm.{key}", None)
        return
    heads = gguf.take("ssm.time_step_rank", int)
    gguf.config |= {
        "mamba_n_heads": heads,
        "mamba_n_groups": gguf.take("ssm.group_count", int),
        "mamba_d_head": gguf.take("ssm.inner_size", int) // max(heads, 1),
        "mamba_d_state": gguf.take("ssm.state_size", int),
        "mamba_d_conv": gguf.take("ssm.conv_kernel", int),
    }


_TENSORS = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    **{f"ffn_{kind}_exps.weight": f"block_sparse_moe.{kind}_proj" for kind in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{kind}_shexp": f"mlp.{kind}_proj" for kind in ("gate", "up", "down")},
}


def _gguf(architecture: str) -> GgufNames:
    return GgufNames(architecture, _read_keys, _TENSORS, interleaved_rope=True)


FAMILIES = {
    "granite": Family(GraniteConfig, "granite:build", _gguf("granite")),
    "granitemoe": Family(GraniteMoeConfig, "granite:build", _gguf("granitemoe")),
    "granitemoeshared": Family(GraniteMoeConfig, "granite:build"),  # its GGUF files say "granitemoe"
    "granitemoehybrid": Family(GraniteHybridConfig, "granite:build", _gguf("granitehybrid")),
}
