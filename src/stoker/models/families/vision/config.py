"""The base config of a model that takes images, and the reader of a GGUF projector's metadata."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from stoker.models.families.config import MAX_LAYERS
from stoker.models.families.numbers import Size, Theta
from stoker.models.tensors import TensorInfo

T = TypeVar("T")

# The key under which a text model's config holds the multimodal config, and the prefixes of the image tensors.
VISION, VISION_ENCODER, CONNECTOR = "vision", "vision.encoder", "vision.connector"


class ProjectorMetadata:
    """An mmproj file's header, and the config of the text model that it serves."""

    def __init__(self, keys: dict[str, Any], tensors: dict[str, TensorInfo], text: dict[str, Any]) -> None:
        self.tensors = tensors
        self.text = text
        self._keys = keys
        self.layers = self.get("block_count", int)
        if not 0 <= self.layers <= MAX_LAYERS:
            raise ValueError(f"clip.vision.block_count is {self.layers}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        key = f"clip.vision.{key}"
        if key not in self._keys and default is None:
            raise ValueError(f"{key} is missing")
        try:
            return msgspec.convert(self._keys.get(key, default), kind)
        except msgspec.ValidationError as error:
            raise ValueError(f"{key}: {error}") from None

    def size(self, key: str, default: int | None = None) -> int:
        if (size := self.get(key, int, default)) < 1:
            raise ValueError(f"clip.vision.{key} is {size}")
        return size

    def rows(self, tensor: str) -> int:
        if tensor not in self.tensors or len(shape := self.tensors[tensor].shape) < 2:
            raise ValueError(f"tensor {tensor} is missing")
        return shape[-2]

    def encoder_config(self) -> dict[str, Any]:
        if self._keys.get("clip.use_silu"):
            raise ValueError("clip.use_silu is not supported")
        return {
            "hidden_size": self.size("embedding_length"),
            "intermediate_size": self.size("feed_forward_length"),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.size("attention.head_count"),
            "patch_size": self.size("patch_size"),
        }

    def normalization(self) -> dict[str, Any]:
        return {name: self.get(name, list[float]) for name in ("image_mean", "image_std")}


class ProjectorNames(NamedTuple):
    """How an encoder is stored in an mmproj file."""

    type: str  # the value of clip.projector_type
    token: str  # a token in the vocabulary of each text model that it serves
    # Returns config.json's keys, with those of the processor's files under "image_processor".
    read_keys: Callable[[ProjectorMetadata], dict[str, Any]]
    # Maps each GGUF tensor or module to its name here. It may depend on the file.
    tensors: Callable[[ProjectorMetadata], dict[str, str]]


def layer_names(layers: int, prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {
        f"v.blk.{index}.{stored}": f"{VISION_ENCODER}.{prefix}.{index}.{name}"
        for index in range(layers)
        for stored, name in names.items()
    }


class PatchRope(Struct, frozen=True):
    """An encoder's RoPE. Older configs call the same thing "default"."""

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Theta | None = None


class TextConfig(Struct, frozen=True):
    """The keys of the text model that matter for images."""

    hidden_size: Size


class MultimodalConfig(Struct, kw_only=True):
    graph: ClassVar[str]  # "module:function" in runtimes/native/architectures
    projector: ClassVar[ProjectorNames]

    text_config: TextConfig

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        """Channels, height and width. With `any_size`, they are those of one token."""
        raise NotImplementedError

    @property
    def tile_tokens(self) -> int:
        """With `any_size`, this is the most."""
        raise NotImplementedError

    @property
    def any_size(self) -> bool:
        """Whether a tile may be any rectangle of tokens."""
        return False

    @property
    def bidirectional(self) -> bool:
        """Whether the text model gives a tile's tokens bidirectional attention."""
        return False

    @property
    def deepstack_layers(self) -> int:
        """How many of the text model's first layers each add further embeddings to an image's tokens."""
        return 0

    @property
    def placeholder_token(self) -> int:
        """The id that an image's tokens have for per-layer embeddings."""
        return 0

    def rope_axes(self, pairs: int) -> tuple[int, ...]:
        """Returns the axis of each RoPE pair under multimodal RoPE: 0 is time, 1 the row, and 2 the column."""
        return ()
