"""DeepSeek V2 and V3, and GLM-4.7-Flash."""

import re

import gguf
import numpy as np

from tests.runtimes.native.families.tiny_tensors import FULL, Tensors, TinyModel, flatten


class _Tensors(Tensors):
    def __init__(self, config):
        super().__init__(config)
        if config.get("num_nextn_predict_layers"):
            layer = f"model.layers.{config['num_hidden_layers']}"
            self.layer(layer, FULL, config["num_hidden_layers"])
            for name in ("enorm", "hnorm", "shared_head.norm"):
                self.norm(f"{layer}.{name}")
            self.linear(f"{layer}.eh_proj", self.hidden, 2 * self.hidden)
            self[f"{layer}.embed_tokens.weight"] = self["model.embed_tokens.weight"].copy()
            self[f"{layer}.shared_head.head.weight"] = self["lm_head.weight"].copy()

    def layer(self, layer, kind, index):
        config, mlp = self.config, f"{layer}.mlp"
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")
        self.latent_attention(f"{layer}.self_attn")
        if index < config["first_k_dense_replace"]:
            self.feed_forward(mlp, config["intermediate_size"])
            return
        count, inner = config["n_routed_experts"], config["moe_intermediate_size"]
        self.linear(f"{mlp}.gate", count, self.hidden, 1.5)
        if config["topk_method"] == "noaux_tc":
            self.add(f"{mlp}.gate.e_score_correction_bias", count, 0.2)
        for expert in range(count):
            self.feed_forward(f"{mlp}.experts.{expert}", inner)
        self.feed_forward(f"{mlp}.shared_experts", config["n_shared_experts"] * inner)

    def latent_attention(self, module):
        config, hidden = self.config, self.hidden
        heads, rank, plain, rotary = (
            config[key] for key in ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
        )
        if q_rank := config["q_lora_rank"]:
            self.linear(f"{module}.q_a_proj", q_rank, hidden)
            self.norm(f"{module}.q_a_layernorm", q_rank)
        self.linear(f"{module}.{'q_b' if q_rank else 'q'}_proj", heads * (plain + rotary), q_rank or hidden, 1.2)
        self.linear(f"{module}.kv_a_proj_with_mqa", rank + rotary, hidden, 1.2)
        self.norm(f"{module}.kv_a_layernorm", rank)
        self.linear(f"{module}.kv_b_proj", heads * (plain + config["v_head_dim"]), rank)
        self.linear(f"{module}.o_proj", hidden, heads * config["v_head_dim"], 0.8)


_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "qk_rope_head_dim": "rope.dimension_count",
    "kv_lora_rank": "attention.kv_lora_rank",
    "first_k_dense_replace": "leading_dense_block_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "num_experts_per_tok": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}


def _convert(config, tensors):
    """V2 gets the layout of older converters, as most of its published files have. Only GLM keeps its MTP layer."""
    absorbed = config["model_type"] != "deepseek_v2"
    heads, plain, rotary = config["num_attention_heads"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    keys = {key: config[name] for name, key in _KEYS.items()} | {
        "block_count": config["num_hidden_layers"],
        # llama.cpp knows by the published models' sizes which ones lack these two keys.
        "attention.q_lora_rank": config["q_lora_rank"] or 0,
        "expert_gating_func": 2 if config["topk_method"] == "noaux_tc" else 1,
        "attention.head_count_kv": 1 if absorbed else heads,
        "attention.key_length": config["kv_lora_rank"] + rotary,
        "attention.value_length": config["kv_lora_rank"],
    }
    suffix = "_mla" if absorbed else ""
    keys |= {f"attention.key_length{suffix}": plain + rotary, f"attention.value_length{suffix}": config["v_head_dim"]}
    if config["model_type"] == "glm4_moe_lite":
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    if scaling := config.get("rope_scaling"):
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(scaling["factor"]),
            "rope.scaling.original_context_length": scaling["original_max_position_embeddings"],
            "rope.scaling.yarn_log_multiplier": 0.1 * scaling["mscale_all_dim"],
        }

    parts = {}
    for name, values in tensors.items():
        if expert := re.fullmatch(r"(.*\.experts)\.\d+(\..*)", name):
            each = (tensors[f"{expert[1]}.{index}{expert[2]}"] for index in range(config["n_routed_experts"]))
            parts[expert[1] + expert[2]] = np.stack(list(each))
        elif absorbed and "kv_b_proj" in name:
            to_keys, to_values = np.split(values.reshape(heads, -1, values.shape[1]), [plain], axis=1)
            parts |= {name.replace("kv_b", "k_b"): to_keys.mT.copy(), name.replace("kv_b", "v_b"): to_values.copy()}
        else:
            parts[name.replace("correction_bias", "correction.bias")] = values
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.DEEPSEEK2, keys["block_count"])
    stored = {_stored_name(name, names, keys["block_count"]): values for name, values in parts.items()}
    stored.pop(None, None)
    return {"general.architecture": "deepseek2"} | {f"deepseek2.{key}": value for key, value in keys.items()}, stored


def _stored_name(name, names, blocks):
    mtp = re.fullmatch(r"model\.layers\.(\d+)\.((eh_proj|enorm|hnorm|embed_tokens|shared_head)\..*)", name)
    if mtp and int(mtp[1]) < blocks:
        return f"blk.{mtp[1]}.nextn.{mtp[2].replace('shared_head.', 'shared_head_')}"
    return names.get_name(name, (".weight", ".bias"))


def _yarn(mscale):
    sizes = {"factor": 40, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
    return {"rope_scaling": {"type": "yarn", "mscale": mscale, "mscale_all_dim": mscale} | sizes}


_COMMON = {
    "num_key_value_heads": 4,
    "head_dim": None,
    "rope_theta": 500.0,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_V2_LITE = {
    "model_type": "deepseek_v2",
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}
_V3 = {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "num_nextn_predict_layers": 1}
_GLM = {"model_type": "glm4_moe_lite", "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1}
MODELS = {
    "deepseek_v2": TinyModel(
        _COMMON | _V2_LITE | _yarn(0.707),
        _Tensors,
        variants={"deepseek_v2_groups": _GROUPS | {"topk_method": "group_limited_greedy", "q_lora_rank": 32}},
        details={"V2's groups of experts": ("deepseek_v2_groups", {"topk_method": "greedy"})},
        convert=_convert,
        cpu_only=True,
    ),
    "deepseek_v3": TinyModel(
        _COMMON | _V3 | _GROUPS | _yarn(1.0),
        _Tensors,
        details={
            "V3's groups of experts": ("deepseek_v3", {"topk_group": 4}),
            "the selection bias": ("deepseek_v3", flatten("e_score_correction_bias", 0)),
            "YaRN's factor on the scores": ("deepseek_v3", _yarn(0.5)),
            "interleaved RoPE": ("deepseek_v3", {"rope_interleave": False}),
        },
        convert=_convert,
        cpu_only=True,
    ),
    "glm4_moe_lite": TinyModel(_COMMON | _GLM, _Tensors, convert=_convert, cpu_only=True),
}
