"""Maps GGUF tensor names to the Hugging Face names that the architectures use."""

import re

from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS
from stoker.models.tensors import TensorInfo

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
}


def named_tensors(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    """Returns a supported checkpoint's tensors by Hugging Face name. An unknown tensor keeps its stored name."""
    config = checkpoint.config
    if checkpoint.format != "gguf" or not (gguf := DECODERS[config["model_type"]].gguf):
        return checkpoint.tensors
    layers = config["num_hidden_layers"]
    layer_names = _LAYER_TENSORS | gguf.layer_tensors
    stacked = gguf.stacked_tensors(config)
    tensors: dict[str, TensorInfo] = {}
    for stored, tensor in checkpoint.tensors.items():
        if not (layer := _LAYER.fullmatch(stored)):
            tensors[_rename(stored, _MODEL_TENSORS | gguf.model_tensors) or stored] = tensor
            continue
        index = int(layer[1])
        prefix = f"model.layers.{index}." if index < layers else f"mtp.layers.{index - layers}."
        parts = {layer[2]: tensor}
        first, second, rows = stacked.get(layer[2], ("", "", 0))
        if len(tensor.shape) == 2 and 0 < rows < tensor.shape[0]:
            split = tensor.shape[0] - rows
            parts = {f"{first}.weight": tensor.part(0, split), f"{second}.weight": tensor.part(split, rows)}
        for part_name, part in parts.items():
            in_layer = _rename(part_name, layer_names)
            name = prefix + in_layer if in_layer else _rename(part_name, _MTP_TENSORS)
            tensors[name if name and name not in tensors else stored] = part
    return tensors


def _rename(name: str, names: dict[str, str]) -> str:
    module, _, parameter = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{parameter}" if module in names else "")
