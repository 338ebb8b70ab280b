"""The record that describes a family, and the reader of its GGUF metadata."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from stoker.models.families.config import FULL, MAX_LAYERS, SLIDING, DecoderConfig, LayerType
from stoker.models.families.vision.config import MultimodalConfig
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
        self.value_size = self.take("attention.value_length", int, head_size)
        self.rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self.take("rope.freq_base", float, 10_000.0)}
        self.rotary_size = rotary = self.take("rope.dimension_count", int, head_size)
        if rotary != head_size:
            # The product is rounded down later, and must give the same count again.
            is_exact = int(rotary / head_size * head_size) == rotary
            self.rope["partial_rotary_factor"] = (rotary if is_exact else rotary + 0.5) / head_size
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

    def sliding_layer_types(self, period: int) -> list[LayerType]:
        """Returns each layer's type. Unless the file has a pattern, every `period`-th has full attention."""
        return [SLIDING if slides else FULL for slides in self.layer_flags("attention.sliding_window_pattern", period)]

    def apply_sliding_window(self, sliding: list[bool]) -> int | None:
        """Sets the layers' types and RoPE, and returns the window. If the file has none, all attention is full."""
        window = self.take("attention.sliding_window", int, 0)
        local = {"rope_type": "default", "rope_theta": self.take("rope.freq_base_swa", float, 10_000.0)}
        self.config["layer_types"] = [SLIDING if window and slides else FULL for slides in sliding]
        self.config["rope_parameters"] = {FULL: self.rope, SLIDING: local}
        return window or None

    def hybrid_layer_types(self, other: LayerType) -> list[LayerType]:
        """Returns each layer's type, which is `other` where the file lists no KV heads."""
        heads = self.config.get("num_key_value_heads")
        if not isinstance(heads, list):
            return [FULL] * self.layers
        used = self.config["num_key_value_heads"] = next(filter(None, heads), None)
        if len(heads) != self.layers or any(count not in (0, used) for count in heads):
            raise ValueError("attention.head_count_kv must give each layer either 0 or the same number")
        return [FULL if count else other for count in heads]


def pop_renamed(keys: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {new: keys.pop(old) for old, new in names.items() if old in keys}


class GgufNames(Struct, frozen=True):
    """How a family's GGUF files differ from the common keys and tensor names."""

    architecture: str  # the value of general.architecture
    read_keys: Callable[[GgufMetadata], None] | None = None  # moves the family's own keys into the config
    tensors: dict[str, str] = {}  # maps a GGUF tensor or module, without its layer prefix, to its Hugging Face name
    # Given the config, maps each tensor that stacks two matrices to (first, second, rows of the second).
    stacked_tensors: Callable[[dict[str, Any]], dict[str, tuple[str, str, int]]] = lambda config: {}
    interleaved_rope: bool = False  # the rows of each RoPE pair are adjacent in the query and key matrices
    # Other converters' names for the architecture, each with the metadata to correct in such a file.
    aliases: dict[str, dict[str, Any]] = {}
    own_value_size: bool = False  # whether `read_keys` takes values of another size than the keys


class Family(Struct, frozen=True):
    config: type[DecoderConfig]  # its keys, defaults and cache layout
    graph: str  # "module:function" in runtimes/native/architectures
    gguf: GgufNames | None = None
    # The multimodal model types built on this one, each with a config if its vision encoder is supported.
    multimodal: dict[str, type[MultimodalConfig] | None] = {}
    text_config_defaults: dict[str, int] = {}  # required keys that a multimodal model's text_config may omit
    end_texts: tuple[str, ...] = ()  # tokens that end a reply, though a checkpoint's config may not say so
    mtp_head_suffix: str = ""  # if its MTP head is a checkpoint of its own, what that adds to the model's name
