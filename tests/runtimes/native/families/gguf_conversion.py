"""Converts keys and tensors as llama.cpp's converter does. Tensor names come from the gguf package."""

import math
import re

import gguf
import numpy as np

ARCHITECTURES = {
    "mistral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_MTP_TENSORS = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}
_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def convert_common(config, tensors, architecture=None, *, merged=True):
    architecture = architecture or ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys, extra = _keys(architecture, config)
    (member,) = (member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, converted = gguf.TensorNameMap(member, keys["block_count"]), dict(extra)
    for name, values in _stacked(tensors, config, split=architecture != "gemma4").items():
        stored = _stored_name(name, names, config["num_hidden_layers"])
        converted[stored] = _stored_values(architecture, config, name, values)
    if merged and architecture == "qwen35":
        _merge(converted, "attn_qkv", "attn_gate", "attn_qkv_gate")
        _merge(converted, "ssm_beta", "ssm_alpha", "ssm_beta_alpha")
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": keys[key] for key in keys}
    return metadata, converted


def _keys(architecture, config):
    """Returns the architecture's keys, and the tensors that encode parts of the config."""
    keys, tensors = {key: config[name] for name, key in _KEYS.items() if name in config}, {}
    layers, kinds = config["num_hidden_layers"], config.get("layer_types")
    ropes = config.get("rope_parameters") or config | config.get("rope_scaling", {})
    rope = ropes.get("full_attention", ropes)
    size = (
        config.get("global_head_dim")
        or config.get("head_dim")
        or config["hidden_size"] // config["num_attention_heads"]
    )
    rotated = int(size * rope.get("partial_rotary_factor", 1))
    keys |= {"block_count": layers + keys.get("nextn_predict_layers", 0), "rope.freq_base": rope.get("rope_theta", 1e6)}
    if "head_dim" in config:
        keys |= {"attention.key_length": size, "attention.value_length": size}
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if architecture in ("llama", "smollm3", "phi3", "qwen35", "qwen35moe"):
        keys["rope.dimension_count"] = rotated
    if architecture in ("phi3", "gemma3", "gemma4"):
        keys["attention.sliding_window"] = config["sliding_window"] or 0
    if local := ropes.get("sliding_attention", {}).get("rope_theta", config.get("rope_local_base_freq")):
        keys["rope.freq_base_swa"] = local
    if "no_rope_layers" in config:
        keys["attention.rope_pattern"] = [bool(rotates) for rotates in config["no_rope_layers"]]
    if "long_factor" in rope:
        trained = config["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(keys["context_length"] / trained, trained))
        tensors = {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    if architecture == "gemma4":
        keys["attention.sliding_window_pattern"] = sliding = [kind == "sliding_attention" for kind in kinds]
        keys["rope.dimension_count"] = size
        for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
            keys[key] = config["head_dim"]
        if config.get("use_double_wide_mlp"):
            inner, shared = config["intermediate_size"], config["num_kv_shared_layers"]
            keys["feed_forward_length"] = [inner] * (layers - shared) + [2 * inner] * shared
        if heads := config.get("num_global_key_value_heads"):
            keys["attention.head_count_kv"] = [config["num_key_value_heads"] if slides else heads for slides in sliding]
        tensors = {"rope_freqs.weight": np.where(np.arange(0, size, 2) < rotated, 1, 1e30).astype(np.float32)}
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
        recurrent = [kind == "linear_attention" for kind in kinds]
        keys["attention.recurrent_layers"] = recurrent + [False] * (keys["block_count"] - layers)
    return keys, tensors


def _stacked(tensors, config, split):
    """Stacks the experts' gate, up and down matrices into one tensor each."""
    stacked = {}
    for name, values in tensors.items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)\.(.*)", name):
            if match[2] == "0":
                each = [tensors[f"{match[1]}.{expert}.{match[3]}"] for expert in range(config["num_experts"])]
                stacked[f"{match[1]}.{match[3]}"] = np.stack(each)
        elif split and name.endswith("experts.gate_up_proj"):
            for kind, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                stacked[name.replace("gate_up_proj", f"{kind}_proj.weight")] = half
        else:
            stacked[f"{name}.weight" if name.endswith(("_proj", "layer_scalar")) else name] = values
    return stacked


def _stored_name(name, names, layers):
    """The MTP head becomes one more layer."""
    if name in _MTP_TENSORS:
        return f"blk.{layers}.nextn.{_MTP_TENSORS[name]}.weight"
    name = name.replace("mtp.layers.0", f"model.layers.{layers}")
    if (layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and layer[2] in _SCALES:
        return f"blk.{layer[1]}.{_SCALES[layer[2]]}"
    return names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))


def _stored_values(architecture, config, name, values):
    if architecture in ("llama", "smollm3") and re.search(r"\.[qk]_proj\.", name):
        heads = config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
        return values[np.arange(len(values)).reshape(heads, 2, -1).swapaxes(1, 2).ravel()]
    if ".linear_attn." in name:
        return _delta_net_values(config, name, values)
    if architecture in ("gemma3", "qwen35", "qwen35moe") and "norm" in name:
        return values + 1
    return values


def _delta_net_values(config, name, values):
    """Reorders the value heads, so that head h uses key head h % key_heads."""
    if ".norm." in name:
        return values
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    size = 1 if re.search(r"A_log|dt_bias|in_proj_[ab]\.", name) else config["linear_value_head_dim"]
    order = np.arange(heads * size).reshape(key_heads, -1, size).swapaxes(0, 1).ravel()
    if "out_proj" in name:
        return values[:, order]
    untouched = len(values) - len(order)  # queries and keys
    values = values[np.r_[:untouched, untouched + order]]
    return -np.exp(values) if "A_log" in name else values[:, 0] if "conv1d" in name else values


def _merge(tensors, first, second, both):
    for name in [name for name in tensors if f".{first}." in name]:
        halves = [tensors.pop(name), tensors.pop(name.replace(first, second))]
        tensors[name.replace(first, both)] = np.concatenate(halves)
