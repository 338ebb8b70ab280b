"""Granite 3 and 4."""

import re

import numpy as np

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny_tensors import FULL, Tensors, TinyModel, flatten

_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
}


class GraniteTensors(Tensors):
    def layer(self, layer, kind, index):
        config, hidden, inner = self.config, self.hidden, self.config["intermediate_size"]
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")
        if kind == "mamba":
            self.mamba(f"{layer}.mamba")
        else:
            self.attention(f"{layer}.self_attn", FULL, shared=False)
        if count := config.get("num_local_experts"):
            self.linear(f"{layer}.block_sparse_moe.router.layer", count, hidden, 1.5)
            self.add(f"{layer}.block_sparse_moe.input_linear.weight", (count, 2 * inner, hidden), hidden**-0.5)
            self.add(f"{layer}.block_sparse_moe.output_linear.weight", (count, hidden, inner), inner**-0.5)
        if shared := config.get("shared_intermediate_size"):
            self.linear(f"{layer}.shared_mlp.input_linear", 2 * shared, hidden, 0.9)
            self.linear(f"{layer}.shared_mlp.output_linear", hidden, shared, 0.9)
        elif not count:
            self.feed_forward(f"{layer}.mlp", inner)

    def mamba(self, module):
        heads, inner = self.config["mamba_n_heads"], 2 * self.hidden
        channels = inner + 2 * self.config["mamba_d_state"]
        self.linear(f"{module}.in_proj", inner + channels + heads, self.hidden)
        self.add(f"{module}.conv1d.weight", (channels, 1, 4), 0.5)
        self.add(f"{module}.conv1d.bias", channels, 0.3)
        self.add(f"{module}.A_log", heads, 1, -2)
        self.add(f"{module}.dt_bias", heads, 1, -2)
        self.add(f"{module}.D", heads, 0.5, 1)
        self.norm(f"{module}.norm", inner)
        self.linear(f"{module}.out_proj", self.hidden, inner, 0.8)


def convert(config, tensors):
    kinds, has_experts = config.get("layer_types", []), bool(config.get("num_local_experts"))
    architecture = "granitehybrid" if "mamba" in kinds else "granitemoe" if has_experts else "granite"
    keys = {key: config[name] for name, key in _KEYS.items() if name in config}
    keys["rope.dimension_count"] = size = config["hidden_size"] // config["num_attention_heads"]
    if kinds:
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (kind != "mamba") for kind in kinds]
        keys |= {"ssm.inner_size": 2 * config["hidden_size"], "rope.scaling.finetuned": "mamba" not in kinds}
    plain = {}
    for name, values in tensors.items():
        if re.search(r"\.[qk]_proj\.", name):
            values = values.reshape(-1, 2, size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        elif name.endswith(("A_log", ".D")):
            values = (-np.exp(values) if "A_log" in name else values)[:, None]
        elif name.endswith(("conv1d.weight", "mamba.norm.weight")):
            values = values[:, 0] if "conv1d" in name else values[None]
        if not (match := re.fullmatch(r"(.*)\.(shared_mlp|block_sparse_moe)\.(in|out)put_linear\.weight", name)):
            plain[name] = values
            continue
        module = "mlp.experts" if "moe" in match[2] else "mlp.shared_expert" if has_experts else "mlp"
        parts = ("gate", "up") if match[3] == "in" else ("down",)
        for part, matrix in zip(parts, np.split(values, len(parts), axis=-2), strict=True):
            plain[f"{match[1]}.{module}.{part}_proj.weight"] = matrix
    metadata, converted = convert_common(config, plain, architecture)
    return metadata | {f"{architecture}.{key}": value for key, value in keys.items()}, converted


_DENSE = {
    "head_dim": None,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.625,
    "logits_scaling": 1.25,
}
_SPARSE = _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32}
_SHARED = _SPARSE | {"shared_intermediate_size": 64}
_HYBRID = _SHARED | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_n_groups": 1,
    "mamba_d_head": 32,
    "mamba_d_state": 32,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
# This is the layout of granite-4.0-350m.
ATTENTION_ONLY = {
    "layer_types": ["attention"] * 3,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "intermediate_size": 64,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
}
MODELS = {
    name: TinyModel(config | {"model_type": name}, GraniteTensors, convert=convert, **more)
    for name, config, more in [
        ("granite", _DENSE, {"details": {"attention": ("granite", {"attention_multiplier": 32**-0.5})}}),
        ("granitemoe", _SPARSE, {}),
        ("granitemoeshared", _SHARED, {}),
        (
            "granitemoehybrid",
            _HYBRID,
            {
                "variants": {"granite4_attention": ATTENTION_ONLY},
                "details": {
                    "no RoPE": ("granitemoehybrid", {"position_embedding_type": "rope"}),
                    "decay rates": ("granitemoehybrid", flatten("A_log", -2)),
                    "skips": ("granitemoehybrid", flatten(".D", 1)),
                },
            },
        ),
    ]
}
