"""Architectures use the tensor names of Hugging Face checkpoints. This finds them in GGUF files."""

import re
from collections.abc import Iterator
from typing import Any

from stoker.models.checkpoint import Checkpoint
from stoker.models.tensors import TensorInfo

_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")
# A key is a tensor's name, or that of a module with a weight and perhaps a bias.
_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PREDICTION = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_COMMON = {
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
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_QWEN35 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{kind}_shexp": f"mlp.shared_expert.{kind}_proj" for kind in ("gate", "up", "down")},
}
_BY_MODEL_TYPE = {
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        **_GEMMA,
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **{f"ffn_{kind}_exps.weight": f"experts.{kind}_proj" for kind in ("gate", "up", "gate_up", "down")},
    },
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35,
}


def named_tensors(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    """A tensor that has no other name keeps the file's."""
    if checkpoint.format != "gguf":
        return checkpoint.tensors
    config, tensors = checkpoint.config, dict[str, TensorInfo]()
    layers, names = config["num_hidden_layers"], _COMMON | _BY_MODEL_TYPE.get(config["model_type"], {})
    for stored, tensor in checkpoint.tensors.items():
        if not (layer := _LAYER.fullmatch(stored)):
            tensors[_renamed(stored, _OUTER) or stored] = tensor
            continue
        index = int(layer[1])
        prefix = f"model.layers.{index}." if index < layers else f"mtp.layers.{index - layers}."
        for part, rows in _unmerged(layer[2], tensor, config):
            inner = _renamed(part, names)
            name = prefix + inner if inner else _renamed(part, _PREDICTION)
            tensors[name if name and name not in tensors else stored] = rows
    return tensors


def _renamed(name: str, names: dict[str, str]) -> str:
    module, _, parameter = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{parameter}" if module in names else "")


def _unmerged(name: str, tensor: TensorInfo, config: dict[str, Any]) -> Iterator[tuple[str, TensorInfo]]:
    """Newer files stack the delta net's projections in pairs."""
    heads, size = config.get("linear_num_value_heads", 0), config.get("linear_value_head_dim", 0)
    merged = {
        "attn_qkv_gate.weight": ("attn_qkv", "attn_gate", heads * size),
        "ssm_beta_alpha.weight": ("ssm_beta", "ssm_alpha", heads),
    }
    first, second, rows = merged.get(name, ("", "", 0))
    if len(tensor.shape) == 2 and 0 < rows < tensor.shape[0]:
        yield f"{first}.weight", tensor.part(0, tensor.shape[0] - rows)
        yield f"{second}.weight", tensor.part(tensor.shape[0] - rows, rows)
    else:
        yield name, tensor
