"""Translates GGUF keys and tensor names into Hugging Face's."""

import re
from typing import Any

from stoker.models.checkpoint import Checkpoint
from stoker.models.families import GGUF_NAMES
from stoker.models.families.record import GgufMetadata, GgufNames, pop_renamed
from stoker.models.tensors import TensorInfo

_COMMON_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# A key that nothing reads is refused, unless it or its value cannot affect the logits.
_IGNORED_KEYS = (
    "vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned", "attention.layer_norm_epsilon"
)  # fmt: skip
# The first three describe encoders whose tensors are in another file, and the others what follows pooling.
_IGNORED_PREFIXES = ("vision.", "audio.", "mm.", "classifier.output_labels", "dense_2_feat_", "dense_3_feat_")
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,  # softmax
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
# Of the families that share an architecture, the first stands for all until its `read_keys` names the model's type.
_ARCHITECTURES = {gguf.architecture: (name, gguf) for name, gguf in reversed(GGUF_NAMES.items())}
_ALIASES = {alias: name for name, (_, gguf) in _ARCHITECTURES.items() for alias in gguf.aliases}

_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")
# Each key names a tensor, or a module with a weight and an optional bias.
_MODEL_TENSORS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MTP_TENSORS = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{kind}_exps.weight": f"mlp.experts.{kind}_proj" for kind in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{kind}_exps.bias": f"mlp.experts.{kind}_proj_bias" for kind in ("gate", "up", "down")},
}


def gguf_config(metadata: dict[str, Any], tensors: dict[str, TensorInfo]) -> tuple[dict[str, Any], str]:
    """Returns the config, and the reason if it is incomplete. Removes from `tensors` those that only hold settings."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    # Keys under "prism" describe transforms that were applied to the weights.
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith((prefix, "prism."))}
    model_type, names = _ARCHITECTURES.get(_ALIASES.get(architecture, architecture), (architecture, None))
    config = pop_renamed(keys, _COMMON_KEYS)
    config |= {"model_type": model_type, "vocab_size": len(metadata["tokenizer.ggml.tokens"])}
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if names is None:
        supported = ", ".join(sorted(_ARCHITECTURES))
        return config, f"the architecture {architecture!r} is not supported; supported: {supported}"
    metadata |= names.aliases.get(architecture, {})
    try:
        gguf = GgufMetadata(keys, tensors, config)
        if gguf.value_size != config["head_dim"] and not names.own_value_size:
            raise ValueError(f"attention.value_length is {gguf.value_size}, but only {config['head_dim']} is supported")
        if names.read_keys:
            names.read_keys(gguf)
        for key, value in keys.items():
            if key not in _IGNORED_KEYS and not key.startswith(_IGNORED_PREFIXES) and _NEUTRAL_VALUES.get(key) != value:
                raise ValueError(f"{key} is not supported")
    except ValueError as error:
        return config, f"unsupported {architecture} metadata: {error}"
    return config, ""


def named_tensors(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    """Returns the tensors by Hugging Face name. An unknown one keeps its stored name."""
    config = checkpoint.config
    if checkpoint.format != "gguf" or not (gguf := GGUF_NAMES.get(checkpoint.model_type)):
        return checkpoint.tensors
    layers = config["num_hidden_layers"]
    layer_names = _LAYER_TENSORS | gguf.tensors
    stacked = gguf.stacked_tensors(config)
    tensors: dict[str, TensorInfo] = {}
    for stored, tensor in checkpoint.tensors.items():
        if not (layer := _LAYER.fullmatch(stored)):
            tensors[rename(stored, _MODEL_TENSORS | gguf.tensors) or stored] = tensor
            continue
        index = int(layer[1])
        prefix = f"model.layers.{index}." if index < layers else f"mtp.layers.{index - layers}."
        parts = {layer[2]: tensor}
        first, second, rows = stacked.get(layer[2], ("", "", 0))
        if len(tensor.shape) == 2 and 0 < rows < tensor.shape[0]:
            split = tensor.shape[0] - rows
            parts = {f"{first}.weight": tensor.part(0, split), f"{second}.weight": tensor.part(split, rows)}
        for part_name, part in parts.items():
            in_layer = rename(part_name, layer_names)
            name = prefix + in_layer if in_layer else rename(part_name, _MTP_TENSORS)
            tensors[name if name and name not in tensors else stored] = part
    return tensors


def architecture_names(architecture: str) -> GgufNames | None:
    return _ARCHITECTURES.get(_ALIASES.get(architecture, architecture), (architecture, None))[1]


def module_name(stored: str, gguf: GgufNames) -> str:
    """Returns a module's Hugging Face name. An unknown one keeps its stored name."""
    if layer := _LAYER.fullmatch(stored):
        prefix, name = f"model.layers.{int(layer[1])}.", rename(f"{layer[2]}.weight", _LAYER_TENSORS | gguf.tensors)
    else:
        prefix, name = "", rename(f"{stored}.weight", _MODEL_TENSORS | gguf.tensors)
    return prefix + name.removesuffix(".weight") if name else stored


def rename(name: str, names: dict[str, str]) -> str:
    module, _, parameter = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{parameter}" if module in names else "")
