"""Gemma 2, 3 and 4. Half or more of their layers use a sliding window."""

from typing import Any, ClassVar, Literal

import numpy as np
from msgspec import Struct, structs

from stoker.models.families.config import FULL, SLIDING, DecoderConfig, KVSpec, LayerType
from stoker.models.families.numbers import Count, HeadSize, Positive, Size, Theta
from stoker.models.families.record import Family, GgufMetadata, GgufNames, pop_renamed
from stoker.models.families.rope import Rope
from stoker.models.families.vision.gemma4 import Gemma4MultimodalConfig, Gemma4UnifiedMultimodalConfig
from stoker.models.families.vision.siglip import Gemma3MultimodalConfig


class GemmaConfig(DecoderConfig, kw_only=True):
    activation = "gelu"
    caps_scores: ClassVar[bool] = False

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    sliding_window_pattern: Size = 6
    rope_theta: Theta = 1_000_000
    rope_local_base_freq: Theta = 10_000
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attn_logit_softcapping and not self.caps_scores:
            raise ValueError("attn_logit_softcapping must be null")

    @property
    def max_context(self) -> int:
        return self.max_position_embeddings  # this already includes the RoPE scaling

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def rope(self, kind: LayerType) -> Rope:
        if kind == FULL:
            return super().rope(kind)
        rope = self.rope_parameters.sliding_attention or Rope()
        return structs.replace(rope, rope_theta=rope.rope_theta or self.rope_local_base_freq)


class Gemma3Config(GemmaConfig, kw_only=True):
    norm_offset = 1

    num_hidden_layers: Size = 26
    sliding_window: int | None = 4096
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention must be false")


class Gemma2Config(Gemma3Config, kw_only=True):
    caps_scores = True

    max_position_embeddings: Size = 8192
    sliding_window_pattern: Size = 2
    rope_theta: Theta = 10_000
    final_logit_softcapping: Positive | None = 30
    attn_logit_softcapping: Positive | None = 50

    def rope(self, kind: LayerType) -> Rope:
        return super().rope(FULL)


class HeadOverrides(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: HeadSize | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig, kw_only=True):
    num_hidden_layers: Size = 30
    sliding_window: int | None = 512
    rope_parameters: Rope = Rope(full_attention=Rope("proportional", partial_rotary_factor=0.25))
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int | str, HeadOverrides] | None = None  # the newer form of the two keys above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262_144
    enable_moe_block: bool = False
    num_experts: Count = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        if self.enable_moe_block and not (0 < self.top_k_experts <= self.num_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs moe_intermediate_size, and top_k_experts up to num_experts")

    def layer_type(self, index: int) -> LayerType:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def kv_spec(self, index: int, context: int) -> KVSpec:
        kind = self.layer_type(index)
        heads = HeadOverrides()
        if self.per_layer_config is not None:
            heads = {int(key): value for key, value in self.per_layer_config.items()}.get(index, heads)
        elif kind == FULL:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            heads = HeadOverrides(self.global_head_dim, kv_heads)
        shared_from = None
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if index >= first_shared:
            shared_from = max((layer for layer in range(first_shared) if self.layer_type(layer) == kind), default=None)
            if shared_from is None:
                raise ValueError(f"num_kv_shared_layers leaves no {kind} layer with keys of its own")
        window = super().kv_spec(index, context).window
        return KVSpec(heads.num_key_value_heads or self.kv_heads, heads.head_dim or self.head_size, window, shared_from)


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    """Gemma 4 12B's text model."""

    max_position_embeddings: Size = 262_144
    sliding_window: int | None = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Count = 0


class Gemma4AssistantConfig(Gemma4Config, kw_only=True):
    """Gemma 4's MTP head: a few narrow layers that read the model's keys and values."""

    hidden_size_per_layer_input: Count = 0

    def kv_spec(self, index: int, context: int) -> KVSpec:
        unshared = structs.replace(self, num_kv_shared_layers=0)
        return Gemma4Config.kv_spec(unshared, index, context)._replace(shared_from=index)


def _read_gemma2_keys(gguf: GgufMetadata) -> None:
    gguf.expect("rope.freq_base_swa", gguf.rope["rope_theta"])
    gguf.config |= {
        "sliding_window": gguf.take("attention.sliding_window", int, 4096),
        "layer_types": gguf.sliding_layer_types(2),
        "attn_logit_softcapping": gguf.take("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": gguf.take("final_logit_softcapping", float, 30.0),
        # GGUF has no key for this. It is the head size, except in the 27B model, which has 46 layers.
        "query_pre_attn_scalar": 144 if gguf.layers == 46 else gguf.config["head_dim"],
    }


def _read_shared_keys(gguf: GgufMetadata) -> None:
    gguf.config |= {
        "sliding_window": gguf.apply_sliding_window(gguf.layer_flags("attention.sliding_window_pattern", 6)),
        "final_logit_softcapping": gguf.take("final_logit_softcapping", float, 0.0) or None,
    }


def _read_gemma3_keys(gguf: GgufMetadata) -> None:
    _read_shared_keys(gguf)
    # GGUF has no key for this. It is the head size, except in the 27B model, which has 62 layers.
    gguf.config["query_pre_attn_scalar"] = 168 if gguf.layers == 62 else gguf.config["head_dim"]


def _read_gemma4_keys(gguf: GgufMetadata) -> None:
    _read_shared_keys(gguf)
    config = gguf.config
    head_size = gguf.take("attention.key_length_swa", int)
    gguf.expect("attention.value_length_swa", head_size)
    gguf.expect("rope.dimension_count_swa", head_size)
    full = [kind == FULL for kind in config["layer_types"]]
    shared = gguf.take("attention.shared_kv_layers", int, 0)
    is_shared = [layer >= gguf.layers - shared for layer in range(gguf.layers)]
    heads, global_heads = _two_values("attention.head_count_kv", config.get("num_key_value_heads"), full)
    inner, shared_inner = _two_values("feed_forward_length", config.get("intermediate_size"), is_shared)
    k_eq_v = any(f"blk.{i}.attn_v.weight" not in gguf.tensors for i in range(gguf.layers) if not is_shared[i])
    config |= {
        "head_dim": head_size,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": heads,
        "num_global_key_value_heads": global_heads if k_eq_v else None,
        "attention_k_eq_v": k_eq_v,
        "num_kv_shared_layers": shared,
        "intermediate_size": inner,
        "use_double_wide_mlp": shared_inner != inner,
        "hidden_size_per_layer_input": gguf.take("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in gguf.tensors,
    }
    experts = {"expert_count": "num_experts", "expert_used_count": "top_k_experts"}
    config |= pop_renamed(gguf.keys, experts | {"expert_feed_forward_length": "moe_intermediate_size"})
    if tensor := gguf.tensors.pop("rope_freqs.weight", None):
        # The converter disables RoPE for a pair by dividing its frequency by a huge number.
        divisors = tensor.floats().ravel()
        rotated = int(np.count_nonzero(divisors == 1))
        if 2 * len(divisors) != config["global_head_dim"] or not (divisors[rotated:] > 1e20).all():
            raise ValueError("rope_freqs.weight must be 1 for the first pairs and disable the others")
        gguf.rope |= {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}


def _read_assistant_keys(gguf: GgufMetadata) -> None:
    gguf.expect("nextn_predict_layers", gguf.layers)
    gguf.take("embedding_length_out", int)  # the model's hidden size, which the projections' shapes also give
    _read_gemma4_keys(gguf)


def _two_values(key: str, values: Any, second: list[bool]) -> tuple[Any, Any]:
    """Returns a key's values for the layers where `second` is false and true."""
    if not isinstance(values, list):
        return values, values
    by_kind = dict(zip(second, values, strict=False))
    if not values or values != [by_kind.get(kind) for kind in second]:
        raise ValueError(f"{key} varies between layers of one kind")
    return by_kind.get(False, values[0]), by_kind.get(True, values[0])


_GEMMA3_TENSORS = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4_TENSORS = _GEMMA3_TENSORS | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{kind}_exps.weight": f"experts.{kind}_proj" for kind in ("gate", "up", "gate_up", "down")},
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GEMMA3_GGUF = GgufNames("gemma3", _read_gemma3_keys, _GEMMA3_TENSORS)
_GEMMA4_GGUF = GgufNames("gemma4", _read_gemma4_keys, _GEMMA4_TENSORS)
FAMILIES = {
    "gemma2": Family(Gemma2Config, "gemma:build_gemma2", GgufNames("gemma2", _read_gemma2_keys, _GEMMA3_TENSORS)),
    "gemma3_text": Family(
        Gemma3Config, "gemma:build_gemma3", _GEMMA3_GGUF, multimodal={"gemma3": Gemma3MultimodalConfig}
    ),
    "gemma4_text": Family(
        Gemma4Config,
        "gemma:build_gemma4",
        _GEMMA4_GGUF,
        multimodal={"gemma4": Gemma4MultimodalConfig},
        mtp_head_suffix="-assistant",
    ),
    # Its GGUF files have the architecture gemma4.
    "gemma4_unified_text": Family(
        Gemma4UnifiedConfig,
        "gemma:build_gemma4",
        multimodal={"gemma4_unified": Gemma4UnifiedMultimodalConfig},
        mtp_head_suffix="-assistant",
    ),
}

_ASSISTANT_TENSORS = _GEMMA4_TENSORS | {
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
    "masked_embd_centroids": "masked_embedding.centroids",
    "masked_embd_ordering": "masked_embedding.token_ordering",
}
_ASSISTANT_GGUF = GgufNames("gemma4-assistant", _read_assistant_keys, _ASSISTANT_TENSORS)
MTP_HEADS = {
    "gemma4_assistant": Family(Gemma4AssistantConfig, "gemma:add_assistant", _ASSISTANT_GGUF),
    "gemma4_unified_assistant": Family(Gemma4AssistantConfig, "gemma:add_assistant"),
}
