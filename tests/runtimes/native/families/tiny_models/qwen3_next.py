"""Qwen3-Next, whose layers are Qwen3.5's with fused projections."""

import numpy as np

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny_tensors import FULL, LINEAR, Tensors, TinyModel


class NextTensors(Tensors):
    def __init__(self, config):
        """The published config lists neither the layers' types nor the MTP head, and its experts are stored apart."""
        period = config["full_attention_interval"]
        kinds = [LINEAR if (index + 1) % period else FULL for index in range(config["num_hidden_layers"])]
        implied = {"model_type": "qwen3_5_moe_text", "layer_types": kinds, "mtp_num_hidden_layers": 1}
        super().__init__(config | implied)

    def delta_net(self, module):
        super().delta_net(module)
        for fused, parts in {"qkvz": ("qkv", "z"), "ba": ("b", "a")}.items():
            rows = sum(len(self.pop(f"{module}.in_proj_{part}.weight")) for part in parts)
            self.linear(f"{module}.in_proj_{fused}", rows, self.hidden)

    def experts(self, module, fused):
        super().experts(module, fused=False)


def convert(config, tensors, *, split=True):
    """Without `split`, queries, keys, values and gates stay in one tensor, as in the first published files."""
    inner = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    is_mixer = {name: ".linear_attn." in name for name in tensors}
    plain = {name: values + 1 if "norm" in name else values for name, values in tensors.items() if not is_mixer[name]}
    metadata, converted = convert_common(config | {"mtp_num_hidden_layers": 1}, plain, "qwen3next")
    for layer in dict.fromkeys(name.split(".")[2] for name in tensors if is_mixer[name]):
        prefix = f"model.layers.{layer}.linear_attn."
        mixer = {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}
        converted |= {f"blk.{layer}.{name}": values for name, values in _convert_mixer(config, mixer, split).items()}
    metadata |= {"qwen3next.ssm.inner_size": inner, "qwen3next.rope.dimension_count": config["head_dim"] // 4}
    return metadata, converted


def _convert_mixer(config, mixer, split):
    key_heads, key_size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    inner = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    stored = {
        "ssm_a": -np.exp(mixer["A_log"]),
        "ssm_dt.bias": mixer["dt_bias"],
        "ssm_conv1d.weight": mixer["conv1d.weight"][:, 0],
        "ssm_norm.weight": mixer["norm.weight"],
        "ssm_ba.weight": mixer["in_proj_ba.weight"],
        "ssm_in.weight": mixer["in_proj_qkvz.weight"],
        "ssm_out.weight": mixer["out_proj.weight"],
    }
    if split:
        groups = stored.pop("ssm_in.weight").reshape(key_heads, -1, config["hidden_size"])
        parts = np.split(groups, np.cumsum([key_size, key_size, inner // key_heads]), axis=1)
        *qkv, gate = map(np.concatenate, parts)
        stored |= {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": gate}
    return stored


_CONFIG = {
    "model_type": "qwen3_next",
    "full_attention_interval": 2,
    "head_dim": 64,
    "partial_rotary_factor": 0.25,
    "rope_theta": 500.0,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "use_sliding_window": False,
}
MODELS = {"qwen3_next": TinyModel(_CONFIG, NextTensors, convert=convert)}
