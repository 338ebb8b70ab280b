"""Gemma 4 takes an image of any shape. Its unified models have no encoder, and only project each token's pixels."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker.models.families.numbers import Count, Positive, Size
from stoker.models.families.vision.config import (
    CONNECTOR,
    VISION_ENCODER,
    MultimodalConfig,
    PatchRope,
    ProjectorMetadata,
    ProjectorNames,
    TextConfig,
    layer_names,
)
from stoker.protocol.request import MAX_TILE_TOKENS

_Tokens = Annotated[int, Meta(ge=1, le=MAX_TILE_TOKENS)]
_DEFAULT_TOKENS = 280


class Gemma4TextConfig(TextConfig, frozen=True):
    vocab_size: Size
    pad_token_id: Count | None = None
    use_bidirectional_attention: str | None = None

    def __post_init__(self) -> None:
        if (self.pad_token_id or 0) >= self.vocab_size:
            raise ValueError("pad_token_id is outside the vocabulary")


class Patches(Struct, kw_only=True):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3  # patches along each side of a token
    rms_norm_eps: Positive = 1e-6


class Gemma4VisionConfig(Patches, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    position_embedding_size: Size = 10_240
    rope_parameters: PatchRope | None = None
    use_clipped_linears: bool = False
    standardize: bool = False


class Gemma4UnifiedVisionConfig(Patches, kw_only=True):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120
    num_soft_tokens: _Tokens = _DEFAULT_TOKENS


def _read_shared_keys(gguf: ProjectorMetadata, vision: dict[str, Any]) -> dict[str, Any]:
    patches = {"patch_size": gguf.size("patch_size"), "pooling_kernel_size": gguf.size("projector.scale_factor", 3)}
    # GGUF has no key for this. The models without per-layer embeddings are the ones that have it.
    bidirectional = None if gguf.text.get("hidden_size_per_layer_input") else "vision"
    return {
        "vision_config": vision | patches | {"rms_norm_eps": gguf.get("attention.layer_norm_epsilon", float)},
        "text_config": gguf.text | {"use_bidirectional_attention": bidirectional},
        "image_processor": patches,
    }


def _read_keys(gguf: ProjectorMetadata) -> dict[str, Any]:
    vision = gguf.encoder_config()
    vision |= {
        "head_dim": gguf.size("attention.head_dim", vision["hidden_size"] // vision["num_attention_heads"]),
        "position_embedding_size": gguf.rows("v.position_embd.weight"),
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in gguf.tensors,
        "standardize": "v.std_bias" in gguf.tensors,
    }
    return _read_shared_keys(gguf, vision)


def _read_unified_keys(gguf: ProjectorMetadata) -> dict[str, Any]:
    vision = {"mm_embed_dim": gguf.size("embedding_length"), "mm_posemb_size": gguf.rows("v.position_embd.weight")}
    return _read_shared_keys(gguf, vision)


def _tensor_names(gguf: ProjectorMetadata) -> dict[str, str]:
    matrices = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
    matrices |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    layer = {
        **matrices,
        **{f"{stored}.weight": f"{name}.linear.weight" for stored, name in matrices.items()},
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    return layer_names(gguf.layers, "encoder.layers", layer) | {
        "v.patch_embd": f"{VISION_ENCODER}.patch_embedder.input_proj",
        "v.position_embd.weight": f"{VISION_ENCODER}.patch_embedder.position_embedding_table",
        "v.std_bias": f"{VISION_ENCODER}.std_bias",
        "v.std_scale": f"{VISION_ENCODER}.std_scale",
        "mm.input_projection": f"{CONNECTOR}.embedding_projection",
    }


def _unified_tensor_names(_: ProjectorMetadata) -> dict[str, str]:
    return {
        "v.patch_norm.1": f"{VISION_ENCODER}.patch_ln1",
        "v.patch_embd": f"{VISION_ENCODER}.patch_dense",
        "v.patch_norm.2": f"{VISION_ENCODER}.patch_ln2",
        "v.position_embd.weight": f"{VISION_ENCODER}.pos_embedding",
        "v.patch_norm.3": f"{VISION_ENCODER}.pos_norm",
        "mm.input_projection": f"{CONNECTOR}.embedding_projection",
    }


class _Gemma4Base(MultimodalConfig, kw_only=True):
    text_config: Gemma4TextConfig
    vision_config: Patches

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        side = self.vision_config.patch_size * self.vision_config.pooling_kernel_size
        return 3, side, side

    @property
    def any_size(self) -> bool:
        return True

    @property
    def bidirectional(self) -> bool:
        return self.text_config.use_bidirectional_attention == "vision"

    @property
    def placeholder_token(self) -> int:
        return self.text_config.pad_token_id or 0


class Gemma4MultimodalConfig(_Gemma4Base, kw_only=True):
    graph = "vision.gemma4:build"
    projector = ProjectorNames("gemma4v", "<|image>", _read_keys, _tensor_names)

    vision_config: Gemma4VisionConfig
    vision_soft_tokens_per_image: _Tokens = _DEFAULT_TOKENS

    @property
    def tile_tokens(self) -> int:
        """A bidirectional tile needs room in each sequence's sliding windows, so it gets only what the config asks."""
        positions = self.vision_config.position_embedding_size // self.vision_config.pooling_kernel_size
        return min(positions, self.vision_soft_tokens_per_image if self.bidirectional else MAX_TILE_TOKENS)


class Gemma4UnifiedMultimodalConfig(_Gemma4Base, kw_only=True):
    graph = "vision.gemma4:build_unified"
    projector = ProjectorNames("gemma4uv", "<|image>", _read_unified_keys, _unified_tensor_names)

    vision_config: Gemma4UnifiedVisionConfig

    @property
    def tile_tokens(self) -> int:
        return min(self.vision_config.mm_posemb_size, self.vision_config.num_soft_tokens)
