"""Builds a Hugging Face config from a GGUF file's metadata."""

from typing import Any

from stoker.models.families import DECODERS
from stoker.models.families.gguf import GgufMetadata, pop_renamed
from stoker.models.tensors import TensorInfo

_COMMON_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# A key that nothing reads is refused, unless it cannot affect the logits or has a value that does not affect them.
_IGNORED_KEYS = (
    "vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned", "attention.layer_norm_epsilon"
)  # fmt: skip
_IGNORED_PREFIXES = ("vision.", "audio.", "mm.")  # these describe encoders whose tensors are in another file
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,  # softmax
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_ARCHITECTURES = {family.gguf.architecture: (name, family.gguf) for name, family in DECODERS.items() if family.gguf}


def gguf_config(metadata: dict[str, Any], tensors: dict[str, TensorInfo]) -> tuple[dict[str, Any], str]:
    """Returns the config, and the reason if it is incomplete. Removes from `tensors` those that only hold settings."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    # Keys under "prism" describe transforms that were applied to the weights.
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith((prefix, "prism."))}
    model_type, names = _ARCHITECTURES.get(architecture, (architecture, None))
    config = pop_renamed(keys, _COMMON_KEYS)
    config |= {"model_type": model_type, "vocab_size": len(metadata["tokenizer.ggml.tokens"])}
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if names is None:
        return config, f"the architecture {architecture!r} is not supported; supported: {', '.join(_ARCHITECTURES)}"
    try:
        file = GgufMetadata(keys, tensors, config)
        if names.read_keys:
            names.read_keys(file)
        for key, value in keys.items():
            if key not in _IGNORED_KEYS and not key.startswith(_IGNORED_PREFIXES) and _NEUTRAL_VALUES.get(key) != value:
                raise ValueError(f"{key} is not supported")
    except ValueError as error:
        return config, f"unsupported {architecture} metadata: {error}"
    return config, ""
