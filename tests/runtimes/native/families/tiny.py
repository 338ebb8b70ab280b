"""Tiny seeded checkpoints, each with the config keys and tensor names that its family is published with."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCAB, WINDOW = 256, 40
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WHOLE_HEADS = {"hidden_size": 128, "head_dim": None}  # these families derive a head's size
_QWEN = {"rope_theta": 500.0, "use_sliding_window": False, "sliding_window": WINDOW, "max_window_layers": 1}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"sliding_window": WINDOW, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA3 = _GEMMA | {"model_type": "gemma3_text", "num_hidden_layers": 6, "query_pre_attn_scalar": 32}
_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "full_attention_interval": 4,
    "head_dim": 64,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}

_CONFIGS = {
    "qwen2": _QWEN | _WHOLE_HEADS | {"model_type": "qwen2"},
    "qwen3": _QWEN | {"model_type": "qwen3", "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "rope_theta": 500.0, "sliding_window": None},
    "mistral_window": {"model_type": "mistral", "rope_theta": 500.0, "sliding_window": WINDOW},
    "smollm3": _WHOLE_HEADS
    | {
        "model_type": "smollm3",
        "num_hidden_layers": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "rope_theta": 500.0,
        "tie_word_embeddings": True,
    },
    "phi3": _WHOLE_HEADS
    | {
        "model_type": "phi3",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.75,
        "sliding_window": 262144,
        "original_max_position_embeddings": 128,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + pair / 8 for pair in range(12)],
            "long_factor": [1 + pair * 2.5 for pair in range(12)],
        },
    },
    "qwen3_moe": _QWEN | _EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "gemma3": _GEMMA3 | {"sliding_window_pattern": 6, "rope_theta": 5000.0, "rope_local_base_freq": 10000.0},
    # As in the published files, all else is left to the defaults.
    "gemma3_multimodal": _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma4_moe": _GEMMA4
    | {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "qwen3_5": _QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5
    | _EXPERTS
    | {"model_type": "qwen3_5_moe_text", "intermediate_size": None, "shared_expert_intermediate_size": 64},
}
FAMILIES = list(_CONFIGS)

# The multimodal model's type, its prefix in place of `model.`, and one of its vision or audio tensors.
_MULTIMODAL = {
    "gemma3_multimodal": ("gemma3", "language_model.model.", "vision_tower.vision_model.post_layernorm.bias"),
    "gemma4": ("gemma4", "model.language_model.", "model.audio_tower.output_proj.bias"),
    "gemma4_moe": ("gemma4", "model.language_model.", "model.vision_tower.std_bias"),
    "qwen3_5": ("qwen3_5", "model.language_model.", "model.visual.merger.norm.bias"),
    "qwen3_5_moe": ("qwen3_5_moe", "model.language_model.", "model.visual.merger.norm.bias"),
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def text_config(name, **changes):
    config = _COMMON | _CONFIGS[name] | changes
    return {key: value for key, value in config.items() if value is not None or key == "sliding_window"}


def write_family(name, folder: Path, *, edit=None, **changes) -> Path:
    """Writes no tokenizer. `changes` go into the text config, and `edit` may change the tensors, named `model.*`."""
    config = text_config(name, **changes)
    tensors = Tensors(config)
    if edit:
        edit(tensors)
    if name in _MULTIMODAL:
        whole, prefix, other = _MULTIMODAL[name]
        tensors = {prefix + key[6:] if key.startswith("model.") else key: values for key, values in tensors.items()}
        tensors[other] = np.zeros(32, np.float32)
        config = {"model_type": whole, "tie_word_embeddings": config["tie_word_embeddings"], "text_config": config}
        if whole == "gemma3":
            config["vision_config"] = _VISION
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(dict(tensors), folder / "model.safetensors")
    return folder


class Seeded(dict):
    """Values that bfloat16 and float16 both hold exactly. Each tensor's seed is its name."""

    def add(self, name, shape, spread, mean=0.0):
        random = np.random.RandomState(zlib.crc32(name.encode()))  # its stream is frozen across numpy versions
        values = np.round((mean + spread * random.standard_normal(shape)) * 2**14) / 2**14
        self[name] = (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)

    def linear(self, module, rows, columns, gain=1.0, bias=False):
        self.add(f"{module}.weight", (rows, columns), gain / np.sqrt(columns))
        if bias:
            self.add(f"{module}.bias", rows, 0.3)

    def layer_norm(self, module, size):
        self.add(f"{module}.weight", size, 0.2, 1)
        self.add(f"{module}.bias", size, 0.2)


class Tensors(Seeded):
    def __init__(self, config):
        self.config, self.family, self.hidden = config, config["model_type"], config["hidden_size"]
        self.gemma, self.gemma4 = self.family.startswith("gemma"), self.family == "gemma4_text"
        self.qwen3_5 = self.family.startswith("qwen3_5")
        hidden, layers, vocab = self.hidden, config["num_hidden_layers"], config["vocab_size"]
        self.add("model.embed_tokens.weight", (vocab, hidden), 0.3)
        self.norm("model.norm")
        if not config["tie_word_embeddings"]:
            self.linear("lm_head", vocab, hidden, 2)
        for index, kind in enumerate(config.get("layer_types") or [FULL] * layers):
            self.layer(f"model.layers.{index}", kind, index)
        if width := config.get("hidden_size_per_layer_input"):
            self.add("model.embed_tokens_per_layer.weight", (vocab, layers * width), 0.2)
            self.linear("model.per_layer_model_projection", layers * width, hidden)
            self.norm("model.per_layer_projection_norm", width)
        if config.get("mtp_num_hidden_layers"):
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
                self.norm(f"mtp.{name}")
            self.linear("mtp.fc", hidden, 2 * hidden)
            self.layer("mtp.layers.0", FULL, 0)

    def norm(self, module, size=None, mean=1.0):
        offset = self.qwen3_5 or self.family == "gemma3_text"
        self.add(f"{module}.weight", size or self.hidden, 0.2 * mean, mean - offset)

    def layer(self, layer, kind, index):
        config, hidden = self.config, self.hidden
        shared = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")
        if kind == LINEAR:
            self.delta_net(f"{layer}.linear_attn")
        else:
            self.attention(f"{layer}.self_attn", kind, shared)

        sparse = (
            index not in config.get("mlp_only_layers", []) and (index + 1) % config.get("decoder_sparse_step", 1) == 0
        )
        if "moe" in self.family and sparse:
            self.linear(f"{layer}.mlp.gate", config["num_experts"], hidden, 1.5)
            self.experts(f"{layer}.mlp.experts", fused=self.qwen3_5 and layer.startswith("model."))
        else:
            wide = shared and config.get("use_double_wide_mlp")
            self.feed_forward(f"{layer}.mlp", config["intermediate_size"] * (2 if wide else 1))
        if inner := config.get("shared_expert_intermediate_size"):
            self.feed_forward(f"{layer}.mlp.shared_expert", inner)
            self.linear(f"{layer}.mlp.shared_expert_gate", 1, hidden)

        if self.gemma:
            self.norm(f"{layer}.pre_feedforward_layernorm")
            self.norm(f"{layer}.post_feedforward_layernorm")
        if self.gemma4:
            self.add(f"{layer}.layer_scalar", 1, 0.1, 0.8)
        if width := config.get("hidden_size_per_layer_input"):
            self.linear(f"{layer}.per_layer_input_gate", width, hidden, 0.5)
            self.linear(f"{layer}.per_layer_projection", hidden, width)
            self.norm(f"{layer}.post_per_layer_input_norm")
        if config.get("enable_moe_block"):
            self.linear(f"{layer}.router.proj", config["num_experts"], hidden, 1.5)
            self.add(f"{layer}.router.scale", hidden, 2, 8)
            self.add(f"{layer}.router.per_expert_scale", config["num_experts"], 0.3, 1)
            self.experts(f"{layer}.experts", fused=True)
            for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
                self.norm(f"{layer}.{name}")

    def attention(self, module, kind, shared):
        config, hidden = self.config, self.hidden
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        size, keys_are_values = config.get("head_dim", hidden // heads), kind == FULL and config.get("attention_k_eq_v")
        if self.gemma4 and kind == FULL:
            size, kv_heads = config["global_head_dim"], config.get("num_global_key_value_heads", kv_heads)
        self.linear(f"{module}.o_proj", hidden, heads * size, 0.8)
        if self.family == "phi3":
            self.linear(f"{module}.qkv_proj", (heads + 2 * kv_heads) * size, hidden, 1.2)
            return
        biased = self.family == "qwen2"
        for name, count in {"q": heads * (1 + self.qwen3_5), "k": kv_heads, "v": kv_heads}.items():
            if (shared and name != "q") or (keys_are_values and name == "v"):
                continue
            self.linear(f"{module}.{name}_proj", count * size, hidden, 1 if name == "v" else 1.4, biased)
            if name != "v" and (self.gemma or self.family.startswith("qwen3")):
                self.norm(f"{module}.{name}_norm", size, 0.5 if self.gemma4 else 1.3)  # Gemma 4 does not scale scores

    def delta_net(self, module):
        config, hidden = self.config, self.hidden
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        for name, rows in {"qkv": channels, "z": heads * size, "a": heads, "b": heads}.items():
            self.linear(f"{module}.in_proj_{name}", rows, hidden)
        self.add(f"{module}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"]), 0.5)
        self.add(f"{module}.A_log", heads, 1, -2)
        self.add(f"{module}.dt_bias", heads, 1, -1)
        self.add(f"{module}.norm.weight", size, 0.2, 1)
        self.linear(f"{module}.out_proj", hidden, heads * size, 0.5)

    def feed_forward(self, module, inner):
        for name, rows in ({"gate_up": 2 * inner} if self.family == "phi3" else {"gate": inner, "up": inner}).items():
            self.linear(f"{module}.{name}_proj", rows, self.hidden, 0.9)
        self.linear(f"{module}.down_proj", self.hidden, inner, 0.9)

    def experts(self, module, fused):
        count, inner, hidden = self.config["num_experts"], self.config["moe_intermediate_size"], self.hidden
        if fused:
            self.add(f"{module}.gate_up_proj", (count, 2 * inner, hidden), hidden**-0.5)
            self.add(f"{module}.down_proj", (count, hidden, inner), inner**-0.5)
        else:
            for expert in range(count):
                self.feed_forward(f"{module}.{expert}", inner)
