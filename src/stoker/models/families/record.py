"""What is recorded about each model family."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from stoker.models.families.config import DecoderConfig
from stoker.models.families.gguf import GgufMetadata
from stoker.models.families.siglip import MultimodalConfig


class GgufNames(Struct, frozen=True):
    """How a family's GGUF files differ from the keys and tensor names that all families share."""

    architecture: str  # the value of general.architecture
    read_keys: Callable[[GgufMetadata], None] | None = None  # moves the family's own keys into the config
    # These two map a GGUF tensor or module to its Hugging Face name, inside a layer and outside the layers.
    layer_tensors: dict[str, str] = {}
    model_tensors: dict[str, str] = {}
    # Given the config, maps each tensor that stacks two matrices to (first, second, rows of the second).
    stacked_tensors: Callable[[dict[str, Any]], dict[str, tuple[str, str, int]]] = lambda config: {}
    interleaved_rope: bool = False  # the rows of each RoPE pair are adjacent in the query and key matrices


class Family(Struct, frozen=True):
    config: type[DecoderConfig]  # its keys, defaults and cache layout
    graph: str  # "module:function" in runtimes/native/architectures
    gguf: GgufNames | None = None
    # The multimodal model types that contain this text model, each with a config if its vision encoder is supported.
    multimodal: dict[str, type[MultimodalConfig] | None] = {}
    text_config_defaults: dict[str, int] = {}  # required keys that a multimodal model's text_config may omit
