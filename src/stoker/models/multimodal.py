"""The text model inside a multimodal checkpoint, and its vision tower where we know that."""

import re
from typing import Any

from stoker.models.checkpoint import CONNECTOR, TOWER, VISION
from stoker.models.tensors import TensorInfo

_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
_SEEING = ("gemma3", "idefics3", "smolvlm")
_INHERITED = ("tie_word_embeddings", "quantization_config")
# An inner config may leave out whatever equals the defaults of transformers.
_LLAMA = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)(language|text)_model\.")
_TOWER = re.compile(r"^(model\.)?(vision_tower(\.vision_model)?|vision_model)(?=\.)")
_CONNECTOR = re.compile(r"^(model\.)?(multi_modal_projector|connector)(?=\.)")
_OTHER_HALF = re.compile(r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.")


def text_half(config: dict[str, Any], tensors: list[TensorInfo]) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The config, and the tensors by name, as in a checkpoint of the text model alone, but for those under `VISION`."""
    outer_type = str(config.get("model_type"))
    named = {tensor.name: tensor for tensor in tensors}
    if outer_type in _SEEING:
        named = {_CONNECTOR.sub(CONNECTOR, _TOWER.sub(TOWER, name)): tensor for name, tensor in named.items()}
    named = {_TEXT_PREFIX.sub("", name): tensor for name, tensor in named.items() if not _OTHER_HALF.match(name)}
    if isinstance(inner := config.get("text_config"), dict):
        whole, text_type = config, _TEXT_TYPES.get(outer_type)
        inherited = {key: whole[key] for key in _INHERITED if key in whole}
        defaults = _LLAMA if inner.get("model_type", text_type) == "llama" else {}
        config = {"model_type": text_type, **defaults, **inherited, **inner}
        # Of another kind, we do not know what the outer model does to its text. It keeps its name, and is refused.
        if text_type is None:
            config["model_type"] = outer_type
        if outer_type in _SEEING and any(name.startswith(TOWER) for name in named):
            config[VISION] = {key: value for key, value in whole.items() if key != "text_config"}
    if "vocab_size" not in config and (embedding := named.get("model.embed_tokens.weight")) and embedding.shape:
        config = {**config, "vocab_size": embedding.shape[0]}
    return config, named
