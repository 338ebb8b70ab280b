"""A GGUF file's metadata as the config that transformers would write, with what llama.cpp implies spelled out."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from stoker.models.tensors import TensorInfo

T = TypeVar("T")
Config = dict[str, Any]

_COMMON = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# A key that nothing reads is refused, unless it cannot change the logits or has the value that changes nothing.
_HARMLESS = (
    "vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned", "attention.layer_norm_epsilon"
)  # fmt: skip
_OTHER_HALF = ("vision.", "audio.", "mm.")  # some files describe it, though its tensors are in another
_NEUTRAL = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,  # softmax
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_MAX_LAYERS = 4096


class _Translation:
    """Keys and tensors are taken as they are understood."""

    def __init__(self, keys: dict[str, Any], tensors: dict[str, TensorInfo], config: Config) -> None:
        self.keys, self.tensors, self.config = keys, tensors, config
        self.layers = self.take("block_count", int)
        if self.layers > _MAX_LAYERS:
            raise ValueError(f"block_count is {self.layers}")
        width = self.take("attention.key_length", int, 0)
        if not width:
            hidden, heads = self.config.get("hidden_size"), self.config.get("num_attention_heads")
            if not isinstance(hidden, int) or not isinstance(heads, int) or not 0 < heads <= hidden:
                raise ValueError("embedding_length and attention.head_count give no head size")
            width = hidden // heads
        self.expect("attention.value_length", width)
        self.config |= {"head_dim": width, "num_hidden_layers": self.layers}
        self.rope: Config = {"rope_type": "default", "rope_theta": self.take("rope.freq_base", float, 10_000.0)}
        if (rotated := self.take("rope.dimension_count", int, width)) != width:
            # Half a dimension more, so that rounding the product down gives this count again.
            exact = rotated / width
            self.rope["partial_rotary_factor"] = exact if int(exact * width) == rotated else (rotated + 0.5) / width
        self.scaling = _renamed(keys, _SCALING)
        if self.scaling.get("factor") and self.scaling.get("rope_type") != "none":
            self.rope |= {"rope_type": "linear"} | self.scaling
        self.config["rope_parameters"] = self.rope

    def take(self, key: str, kind: type[T], default: T | None = None) -> T:
        if key not in self.keys and default is None:
            raise ValueError(f"{key} is missing")
        try:
            return msgspec.convert(self.keys.pop(key, default), kind)
        except msgspec.ValidationError as error:
            raise ValueError(f"{key}: {error}") from None

    def expect(self, key: str, value: object) -> None:
        if (found := self.keys.pop(key, value)) != value:
            raise ValueError(f"{key} is {found}, but only {value} is supported")

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag for each layer. Unless the file lists them, every `period`-th is false."""
        if isinstance(self.keys.get(key), list):
            return [bool(flag) for flag in self.keys.pop(key)[: self.layers]]
        period = self.take(key, int, period)
        return [not period or (layer + 1) % period != 0 for layer in range(self.layers)]


def _renamed(keys: dict[str, Any], names: dict[str, str]) -> Config:
    return {ours: keys.pop(theirs) for theirs, ours in names.items() if theirs in keys}


def _smollm3(file: _Translation) -> None:
    file.config["no_rope_layers"] = [int(rotates) for rotates in file.pattern("attention.rope_pattern", 4)]


def _phi3(file: _Translation) -> None:
    file.config["sliding_window"] = file.take("attention.sliding_window", int, 0) or None
    original = file.scaling.get("original_max_position_embeddings")
    file.config["original_max_position_embeddings"] = original
    names = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("long", "short")}
    if file.tensors.keys() >= set(names.values()):
        file.rope |= {key: file.tensors.pop(name).floats().tolist() for key, name in names.items()}
        file.rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        file.rope["attention_factor"] = file.take("rope.scaling.attn_factor", float, 1.0)


def _qwen_experts(file: _Translation) -> None:
    file.config |= {
        "num_experts": file.take("expert_count", int),
        "num_experts_per_tok": file.take("expert_used_count", int),
        "moe_intermediate_size": file.take("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


def _gemma(file: _Translation) -> None:
    window = file.take("attention.sliding_window", int, 0)
    sliding = file.pattern("attention.sliding_window_pattern", 6)
    local = {"rope_type": "default", "rope_theta": file.take("rope.freq_base_swa", float, 10_000.0)}
    file.config |= {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in sliding],
        "rope_parameters": {"full_attention": file.rope, "sliding_attention": local},
        "final_logit_softcapping": file.take("final_logit_softcapping", float, 0.0) or None,
    }


def _gemma3(file: _Translation) -> None:
    _gemma(file)
    # Files do not state it. Only the 27B, known by its depth, differs from the head size.
    file.config["query_pre_attn_scalar"] = 168 if file.layers == 62 else file.config["head_dim"]


def _gemma4(file: _Translation) -> None:
    _gemma(file)
    config, width = file.config, file.take("attention.key_length_swa", int)
    file.expect("attention.value_length_swa", width)
    file.expect("rope.dimension_count_swa", width)
    full = [kind == "full_attention" for kind in config["layer_types"]]
    shared = file.take("attention.shared_kv_layers", int, 0)
    is_shared = [layer >= file.layers - shared for layer in range(file.layers)]
    heads, global_heads = _two_values("attention.head_count_kv", config.get("num_key_value_heads"), full)
    inner, shared_inner = _two_values("feed_forward_length", config.get("intermediate_size"), is_shared)
    keys_only = any(
        f"blk.{layer}.attn_v.weight" not in file.tensors for layer, reads in enumerate(is_shared) if not reads
    )
    config |= {
        "head_dim": width,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": heads,
        "num_global_key_value_heads": global_heads if keys_only else None,
        "attention_k_eq_v": keys_only,
        "num_kv_shared_layers": shared,
        "intermediate_size": inner,
        "use_double_wide_mlp": shared_inner != inner,
        "hidden_size_per_layer_input": file.take("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in file.tensors,
    }
    experts = {"expert_count": "num_experts", "expert_used_count": "top_k_experts"}
    config |= _renamed(file.keys, experts | {"expert_feed_forward_length": "moe_intermediate_size"})
    if tensor := file.tensors.pop("rope_freqs.weight", None):
        # The pairs that do not turn have their frequencies divided by a huge number.
        divisors = tensor.floats().ravel()
        turning = int(np.count_nonzero(divisors == 1))
        if 2 * len(divisors) != config["global_head_dim"] or not (divisors[turning:] > 1e20).all():
            raise ValueError("rope_freqs.weight must leave the first pairs alone and stop the others")
        file.rope |= {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


def _two_values(key: str, values: Any, second: list[bool]) -> tuple[Any, Any]:
    """A value given once or for each layer, as that of the layers of a first and of a second kind."""
    if not isinstance(values, list):
        return values, values
    by_kind = dict(zip(second, values, strict=False))
    if not values or values != [by_kind.get(kind) for kind in second]:
        raise ValueError(f"{key} varies between layers of one kind")
    return by_kind.get(False, values[0]), by_kind.get(True, values[0])


def _qwen35(file: _Translation) -> None:
    predicting = file.take("nextn_predict_layers", int, 0)
    file.layers -= predicting
    file.keys.pop("rope.dimension_sections", None)  # for text, all sections have the same position
    linear = file.pattern("attention.recurrent_layers", file.take("full_attention_interval", int, 4))
    value_heads = file.take("ssm.time_step_rank", int)
    file.config |= {
        "num_hidden_layers": file.layers,
        "mtp_num_hidden_layers": predicting,
        "layer_types": ["linear_attention" if recurs else "full_attention" for recurs in linear],
        "linear_conv_kernel_dim": file.take("ssm.conv_kernel", int),
        "linear_key_head_dim": file.take("ssm.state_size", int),
        "linear_num_key_heads": file.take("ssm.group_count", int),
        "linear_value_head_dim": file.take("ssm.inner_size", int) // max(value_heads, 1),
        "linear_num_value_heads": value_heads,
    }
    file.rope.setdefault("partial_rotary_factor", 1.0)


def _qwen35_experts(file: _Translation) -> None:
    _qwen35(file)
    _qwen_experts(file)
    file.config["shared_expert_intermediate_size"] = file.take("expert_shared_feed_forward_length", int)


# By `general.architecture`: the model type, and what it adds to the common keys. Mistral's files say "llama".
_ARCHITECTURES: dict[str, tuple[str, Callable[[_Translation], None] | None]] = {
    "llama": ("llama", None),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "smollm3": ("smollm3", _smollm3),
    "phi3": ("phi3", _phi3),
    "qwen3moe": ("qwen3_moe", _qwen_experts),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35_experts),
}


def gguf_config(metadata: dict[str, Any], tensors: dict[str, TensorInfo]) -> tuple[Config, str]:
    """The config, and why it cannot be run if it leaves something out. Tensors that go into it leave `tensors`."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    # Keys under "prism" describe transforms that were folded into the weights.
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith((prefix, "prism."))}
    model_type, specialize = _ARCHITECTURES.get(architecture, (architecture, None))
    config = _renamed(keys, _COMMON) | {"model_type": model_type, "vocab_size": len(metadata["tokenizer.ggml.tokens"])}
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if architecture not in _ARCHITECTURES:
        return config, f"the architecture {architecture!r} is not supported; supported: {', '.join(_ARCHITECTURES)}"
    try:
        file = _Translation(keys, tensors, config)
        if specialize:
            specialize(file)
        for key, value in keys.items():
            if key not in _HARMLESS and not key.startswith(_OTHER_HALF) and _NEUTRAL.get(key) != value:
                raise ValueError(f"{key} is not supported")
    except ValueError as error:
        return config, f"unsupported {architecture} metadata: {error}"
    return config, ""
