"""Qwen3-VL's text models. They are Qwen3's, except that an image changes their positions and their first layers."""

from stoker.models.families.config import FULL
from stoker.models.families.numbers import Size, Theta
from stoker.models.families.qwen import Qwen3Config, Qwen3MoeConfig, read_moe_keys
from stoker.models.families.record import Family, GgufMetadata, GgufNames
from stoker.models.families.vision.qwen import Qwen3VLConfig


class Qwen3VLTextConfig(Qwen3Config, kw_only=True):
    supported_layer_types = (FULL,)

    max_position_embeddings: Size = 128_000
    rope_theta: Theta = 500_000


class Qwen3VLMoeTextConfig(Qwen3MoeConfig, kw_only=True):
    supported_layer_types = (FULL,)

    intermediate_size: Size = 5632
    num_key_value_heads: Size | None = 16
    max_position_embeddings: Size = 128_000
    rope_theta: Theta = 500_000
    num_experts: Size = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408

    def __post_init__(self) -> None:
        super().__post_init__()
        self.norm_topk_prob = True  # This family ignores the key.


def _read_keys(gguf: GgufMetadata) -> None:
    gguf.config["deepstack_layers"] = gguf.take("n_deepstack_layers", int, 0)
    gguf.keys.pop("rope.dimension_sections", None)  # Only images need it, so the projector's reader takes it.


def _read_moe_keys(gguf: GgufMetadata) -> None:
    _read_keys(gguf)
    read_moe_keys(gguf)


FAMILIES = {
    "qwen3_vl_text": Family(
        Qwen3VLTextConfig, "qwen_vl:build", GgufNames("qwen3vl", _read_keys), multimodal={"qwen3_vl": Qwen3VLConfig}
    ),
    "qwen3_vl_moe_text": Family(
        Qwen3VLMoeTextConfig,
        "qwen_vl:build_moe",
        GgufNames("qwen3vlmoe", _read_moe_keys),
        multimodal={"qwen3_vl_moe": Qwen3VLConfig},
    ),
}
