"""Translates GGUF metadata into the config that transformers would write, with llama.cpp's defaults made explicit."""

from typing import Any, TypeVar

import msgspec

from stoker.models.families.config import MAX_LAYERS
from stoker.models.tensors import TensorInfo

T = TypeVar("T")

_ROPE_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


class GgufMetadata:
    """Each key or tensor is removed as it is translated into `config`, so what remains was not understood."""

    def __init__(self, keys: dict[str, Any], tensors: dict[str, TensorInfo], config: dict[str, Any]) -> None:
        self.keys = keys
        self.tensors = tensors
        self.config = config
        self.layers = self.take("block_count", int)
        if self.layers > MAX_LAYERS:
            raise ValueError(f"block_count is {self.layers}")
        head_size = self.take("attention.key_length", int, 0)
        if not head_size:
            hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
            if not isinstance(hidden, int) or not isinstance(heads, int) or not 0 < heads <= hidden:
                raise ValueError("embedding_length and attention.head_count give no head size")
            head_size = hidden // heads
        self.expect("attention.value_length", head_size)
        self.rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self.take("rope.freq_base", float, 10_000.0)}
        if (rotary := self.take("rope.dimension_count", int, head_size)) != head_size:
            if int(rotary / head_size * head_size) == rotary:
                self.rope["partial_rotary_factor"] = rotary / head_size
            else:  # the product is rounded down later, and must give the same count again
                self.rope["partial_rotary_factor"] = (rotary + 0.5) / head_size
        self.scaling = pop_renamed(keys, _ROPE_SCALING_KEYS)
        if self.scaling.get("factor") and self.scaling.get("rope_type") != "none":
            self.rope |= {"rope_type": "linear"} | self.scaling
        config |= {"head_dim": head_size, "num_hidden_layers": self.layers, "rope_parameters": self.rope}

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

    def layer_flags(self, key: str, period: int) -> list[bool]:
        """Returns a flag for each layer. Unless the file lists them, every `period`-th is false."""
        if isinstance(self.keys.get(key), list):
            return [bool(flag) for flag in self.keys.pop(key)[: self.layers]]
        period = self.take(key, int, period)
        return [not period or (layer + 1) % period != 0 for layer in range(self.layers)]


def pop_renamed(keys: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {new: keys.pop(old) for old, new in names.items() if old in keys}
