"""LFM2, dense and with experts."""

import re

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny_tensors import FULL, Seeded, TinyModel, flatten

_INNER = 96  # the width of the dense MLPs, after `block_auto_adjust_ff_dim`


def _attends(config):
    if "layer_types" in config:
        return [kind == FULL for kind in config["layer_types"]]
    return [index in config["full_attn_idxs"] for index in range(config["num_hidden_layers"])]


class Lfm2Tensors(Seeded):
    def __init__(self, config):
        hidden = self.hidden = config["hidden_size"]
        size = hidden // config["num_attention_heads"]
        self.add("model.embed_tokens.weight", (config["vocab_size"], hidden), 0.3)
        self.add("model.embedding_norm.weight", hidden, 0.2, 1)
        for index, attends in enumerate(_attends(config)):
            layer = f"model.layers.{index}"
            for name in ("operator_norm", "ffn_norm"):
                self.add(f"{layer}.{name}.weight", hidden, 0.2, 1)
            if attends:
                for name in ("q", "k", "v", "out"):
                    rows = size * config["num_key_value_heads"] if name in ("k", "v") else hidden
                    self.linear(f"{layer}.self_attn.{name}_proj", rows, hidden)
                for name in "qk":
                    self.add(f"{layer}.self_attn.{name}_layernorm.weight", size, 0.25, 1.3)
            else:
                self.linear(f"{layer}.conv.in_proj", 3 * hidden, hidden)
                self.add(f"{layer}.conv.conv.weight", (hidden, 1, config["conv_L_cache"]), 0.5)
                self.linear(f"{layer}.conv.out_proj", hidden, hidden, 0.5)
            if "num_experts" not in config or index < config["num_dense_layers"]:
                self.feed_forward(f"{layer}.feed_forward", config.get("intermediate_size", _INNER))
                continue
            self.linear(f"{layer}.feed_forward.gate", config["num_experts"], hidden, 1.5)
            self.add(f"{layer}.feed_forward.expert_bias", config["num_experts"], 0.2)
            for expert in range(config["num_experts"]):
                self.feed_forward(f"{layer}.feed_forward.experts.{expert}", config["moe_intermediate_size"])

    def feed_forward(self, module, inner):
        for name, shape in {"w1": (inner, self.hidden), "w3": (inner, self.hidden), "w2": (self.hidden, inner)}.items():
            self.linear(f"{module}.{name}", *shape, 0.9)


def convert(config, tensors):
    architecture = config["model_type"].replace("_", "")
    keys = {
        "feed_forward_length": config.get("intermediate_size", _INNER),
        "attention.head_count_kv": [config["num_key_value_heads"] * attends for attends in _attends(config)],
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
    }
    if "num_experts" in config:
        keys |= {"leading_dense_block_count": config["num_dense_layers"], "expert_gating_func": 2}
    plain = {}
    for name, values in tensors.items():
        name = re.sub(r"model\.(?=.*\.experts\.)", "", name).replace("expert_bias", "expert_bias.bias")
        plain[name] = values[:, 0] if values.ndim == 3 else values
    metadata, converted = convert_common(config, plain, architecture)
    return metadata | {f"{architecture}.{key}": value for key, value in keys.items()}, converted


_COMMON = {
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": None,
    "rms_norm_eps": None,
    "tie_word_embeddings": None,
    "norm_eps": 1e-5,
    "rope_theta": 500.0,
    "conv_L_cache": 3,
    "conv_bias": False,
}
_DENSE = _COMMON | {
    "model_type": "lfm2",
    "full_attn_idxs": [1],
    "intermediate_size": None,
    "block_ff_dim": 100,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 32,
}
_SPARSE = _COMMON | {
    "model_type": "lfm2_moe",
    "layer_types": ["conv", "conv", FULL],
    "num_dense_layers": 1,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
MODELS = {
    "lfm2": TinyModel(
        _DENSE, Lfm2Tensors, details={"key norms": ("lfm2", flatten("k_layernorm.weight", 1.3))}, convert=convert
    ),
    "lfm2_moe": TinyModel(
        _SPARSE, Lfm2Tensors, details={"the selection bias": ("lfm2_moe", flatten("expert_bias", 0))}, convert=convert
    ),
}
