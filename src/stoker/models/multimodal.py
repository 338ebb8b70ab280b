"""The text model inside a multimodal checkpoint."""

import re
from typing import Any

from stoker.models.tensors import Tensor

_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_INHERITED = ("tie_word_embeddings", "quantization_config")
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_OTHER_HALF = re.compile(r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.")


def text_half(config: dict[str, Any], tensors: list[Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, and the tensors by name, as they would be in a checkpoint of the text model alone."""
    named = {_TEXT_PREFIX.sub("", tensor.name): tensor for tensor in tensors if not _OTHER_HALF.match(tensor.name)}
    if isinstance(inner := config.get("text_config"), dict):
        # Of another kind, we do not know what the outer model does to its text. It keeps its name, and is refused.
        outer_type = str(config.get("model_type"))
        inherited = {key: config[key] for key in _INHERITED if key in config}
        config = {"model_type": _TEXT_TYPES.get(outer_type), **inherited, **inner}
        if outer_type not in _TEXT_TYPES:
            config["model_type"] = outer_type
    if "vocab_size" not in config and (embedding := named.get("model.embed_tokens.weight")) and embedding.shape:
        config = {**config, "vocab_size": embedding.shape[0]}
    return config, named
