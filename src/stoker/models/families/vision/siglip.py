"""SmolVLM (Idefics 3) and Gemma 3, whose SigLIP encoder takes square tiles of one size."""

import math
from typing import Any

from stoker._kernels import MAX_WINDOWED_SPAN
from stoker.models.families.config import Activation, EncoderConfig
from stoker.models.families.numbers import Positive, Size
from stoker.models.families.vision.config import (
    CONNECTOR,
    VISION_ENCODER,
    MultimodalConfig,
    ProjectorMetadata,
    ProjectorNames,
    layer_names,
)

_TILES_A_SIDE = 4  # Every published SmolVLM has this, and older mmproj files omit it.


class SiglipConfig(EncoderConfig, kw_only=True):
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 16

    @property
    def grid_size(self) -> int:
        """Patches along each side of an image. Leftover pixels are dropped."""
        return self.image_size // self.patch_size


class SiglipMultimodalConfig(MultimodalConfig, kw_only=True):
    vision_config: SiglipConfig

    def __post_init__(self) -> None:
        grid = self.vision_config.grid_size
        if not 0 < self.merge_size <= grid or grid % self.merge_size:
            raise ValueError(f"{grid} patches a side cannot be divided into squares of {self.merge_size}")

    @property
    def merge_size(self) -> int:
        """Patches along each side of the square that becomes one token."""
        raise NotImplementedError

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        vision = self.vision_config
        return vision.num_channels, vision.image_size, vision.image_size

    @property
    def tile_tokens(self) -> int:
        return (self.vision_config.grid_size // self.merge_size) ** 2


def _read_encoder_keys(gguf: ProjectorMetadata, default_merge: int) -> tuple[dict[str, Any], int, int]:
    """Returns the encoder's config, the merge size, and the tokens in a tile."""
    vision = gguf.encoder_config()
    vision |= {"image_size": gguf.size("image_size"), "layer_norm_eps": gguf.get("attention.layer_norm_epsilon", float)}
    merge = gguf.size("projector.scale_factor", default_merge)
    return vision, merge, (vision["image_size"] // vision["patch_size"] // merge) ** 2


def _read_idefics3_keys(gguf: ProjectorMetadata) -> dict[str, Any]:
    vision, merge, tokens = _read_encoder_keys(gguf, 2)
    side = vision["image_size"]
    processor = {
        "size": {"longest_edge": gguf.size("preproc_image_size", _TILES_A_SIDE * side)},
        "max_image_size": {"longest_edge": side},
        "image_seq_len": tokens,
    }
    return {"vision_config": vision, "scale_factor": merge, "image_processor": processor | gguf.normalization()}


def _read_gemma3_keys(gguf: ProjectorMetadata) -> dict[str, Any]:
    vision, _, tokens = _read_encoder_keys(gguf, 4)
    processor = {"size": dict.fromkeys(("width", "height"), vision["image_size"]), "image_seq_length": tokens}
    return {"vision_config": vision, "mm_tokens_per_image": tokens, "image_processor": processor | gguf.normalization()}


def _tensor_names(gguf: ProjectorMetadata) -> dict[str, str]:
    # The first converters swapped the names of the MLP's two matrices.
    swapped = gguf.rows("v.blk.0.ffn_up.weight") != gguf.size("feed_forward_length")
    layer = {
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
        "ffn_up": "mlp.fc2" if swapped else "mlp.fc1",
        "ffn_down": "mlp.fc1" if swapped else "mlp.fc2",
    }
    return layer_names(gguf.layers, "encoder.layers", layer) | {
        "v.patch_embd": f"{VISION_ENCODER}.embeddings.patch_embedding",
        "v.position_embd": f"{VISION_ENCODER}.embeddings.position_embedding",
        "v.post_ln": f"{VISION_ENCODER}.post_layernorm",
        "mm.model.fc": f"{CONNECTOR}.modality_projection.proj",
        "mm.soft_emb_norm": f"{CONNECTOR}.mm_soft_emb_norm",
        "mm.input_projection.weight": f"{CONNECTOR}.mm_input_projection_weight",
    }


class Idefics3VisionConfig(SiglipConfig, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class Idefics3Config(SiglipMultimodalConfig, kw_only=True):
    graph = "vision.siglip:build_idefics3"
    projector = ProjectorNames("idefics3", "<fake_token_around_image>", _read_idefics3_keys, _tensor_names)

    vision_config: Idefics3VisionConfig
    scale_factor: Size = 2

    @property
    def merge_size(self) -> int:
        return self.scale_factor


class Gemma3MultimodalConfig(SiglipMultimodalConfig, kw_only=True):
    graph = "vision.siglip:build_gemma3"
    projector = ProjectorNames("gemma3", "<start_of_image>", _read_gemma3_keys, _tensor_names)

    mm_tokens_per_image: Size = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tile_tokens > MAX_WINDOWED_SPAN:
            raise ValueError(f"mm_tokens_per_image must be at most {MAX_WINDOWED_SPAN}")

    @property
    def merge_size(self) -> int:
        return self.vision_config.grid_size // math.isqrt(self.mm_tokens_per_image)

    @property
    def bidirectional(self) -> bool:
        return True
