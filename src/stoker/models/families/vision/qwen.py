"""The vision encoder of Qwen3-VL and Qwen3.5, which takes any shape of image. The text model has multimodal RoPE."""

import math
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, field

from stoker.models.families.config import Activation, EncoderConfig
from stoker.models.families.numbers import Count, Positive, Size
from stoker.models.families.vision.config import (
    VISION_ENCODER,
    MultimodalConfig,
    PatchRope,
    ProjectorMetadata,
    ProjectorNames,
    TextConfig,
    layer_names,
)
from stoker.protocol.request import MAX_TILE_TOKENS

_MIN_PIXELS, _MAX_PIXELS = 256**2, 4096**2  # Every published checkpoint has these, and an mmproj file may omit them.


class RopeSections(Struct, frozen=True):
    mrope_section: tuple[Count, Count, Count] | None = None
    mrope_interleaved: bool = True


class QwenTextConfig(TextConfig, frozen=True):
    rope_parameters: RopeSections | None = None
    rope_scaling: RopeSections | None = None


class QwenVisionConfig(EncoderConfig, kw_only=True):
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Size = field(default=27, name="depth")
    num_attention_heads: Size = field(default=16, name="num_heads")
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6
    in_channels: Size = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: Annotated[tuple[Count, ...], Meta(max_length=64)] = (8, 16, 24)
    rope_parameters: PatchRope | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError("num_position_embeddings must be a square")
        layers = list(self.deepstack_visual_indexes)
        if layers != sorted({layer for layer in layers if layer < self.num_hidden_layers}):
            raise ValueError("deepstack_visual_indexes must name layers in order")


def _deepstack_indexes(gguf: ProjectorMetadata) -> list[int]:
    return [index for index in range(gguf.layers) if f"v.deepstack.{index}.fc1.weight" in gguf.tensors]


def _read_keys(gguf: ProjectorMetadata) -> dict[str, Any]:
    vision, deepstack = gguf.encoder_config(), _deepstack_indexes(gguf)
    vision |= {
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "spatial_merge_size": gguf.size("spatial_merge_size", 2),
        "num_position_embeddings": gguf.rows("v.position_embd.weight"),
        "deepstack_visual_indexes": deepstack,
    }
    if len(deepstack) != (needed := gguf.text.get("deepstack_layers", 0)):
        raise ValueError(f"it has {len(deepstack)} deepstack layers, but the model takes {needed}")
    processor = {
        "patch_size": vision["patch_size"],
        "merge_size": vision["spatial_merge_size"],
        "min_pixels": gguf.size("image_min_pixels", _MIN_PIXELS),
        "max_pixels": gguf.size("image_max_pixels", _MAX_PIXELS),
    }
    return {"vision_config": vision, "image_processor": processor | gguf.normalization()}


def _tensor_names(gguf: ProjectorMetadata) -> dict[str, str]:
    layer = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
    layer |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    deepstack = {
        f"v.deepstack.{index}.{stored}": f"{VISION_ENCODER}.deepstack_merger_list.{number}.{name}"
        for number, index in enumerate(_deepstack_indexes(gguf))
        for stored, name in {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}.items()
    }
    others = {
        "v.patch_embd": "patch_embed.proj",
        "v.patch_embd.weight.1": "patch_embed.second_frame.weight",
        "v.position_embd": "pos_embed",
        "v.post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
    }
    others = {stored: f"{VISION_ENCODER}.{name}" for stored, name in others.items()}
    return layer_names(gguf.layers, "blocks", layer) | deepstack | others


class Qwen3VLConfig(MultimodalConfig, kw_only=True):
    graph = "vision.qwen:build"
    projector = ProjectorNames("qwen3vl_merger", "<|image_pad|>", _read_keys, _tensor_names)
    default_sections: ClassVar[tuple[int, int, int]] = (24, 20, 20)

    text_config: QwenTextConfig
    vision_config: QwenVisionConfig

    def __post_init__(self) -> None:
        if not self._sections.mrope_interleaved:
            raise ValueError("mrope_interleaved must be true")

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        side = self.vision_config.patch_size * self.vision_config.spatial_merge_size
        return self.vision_config.in_channels, side, side

    @property
    def tile_tokens(self) -> int:
        return MAX_TILE_TOKENS

    @property
    def any_size(self) -> bool:
        return True

    @property
    def deepstack_layers(self) -> int:
        return len(self.vision_config.deepstack_visual_indexes)

    def rope_axes(self, pairs: int) -> tuple[int, ...]:
        """The axes take turns. Once one has had its share of the pairs, time takes its turns."""
        sections = self._sections.mrope_section or self.default_sections
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))

    @property
    def _sections(self) -> RopeSections:
        return self.text_config.rope_scaling or self.text_config.rope_parameters or RopeSections()


class Qwen35VisionConfig(QwenVisionConfig, kw_only=True):
    def __post_init__(self) -> None:
        self.deepstack_visual_indexes = ()  # This family ignores the key.
        super().__post_init__()


class Qwen35MultimodalConfig(Qwen3VLConfig, kw_only=True):
    default_sections = (11, 11, 10)

    vision_config: Qwen35VisionConfig
