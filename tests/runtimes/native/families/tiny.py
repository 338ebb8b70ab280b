"""Tiny seeded checkpoints, each with the config keys and tensor names that its family is published with."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.runtimes.native.families.tiny_models import BY_TYPE, MODELS
from tests.runtimes.native.families.tiny_tensors import FULL, LINEAR, SLIDING, VOCAB, WINDOW, Tensors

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
} | {name: model.config for name, model in MODELS.items()}
FAMILIES = list(_CONFIGS)

# The multimodal model's type, its prefix in place of `model.`, and one of its vision or audio tensors.
_MULTIMODAL = {
    "gemma3_multimodal": ("gemma3", "language_model.model.", "vision_tower.vision_model.post_layernorm.bias"),
    "gemma4": ("gemma4", "model.language_model.", "model.audio_tower.output_proj.bias"),
    "gemma4_moe": ("gemma4", "model.language_model.", "model.vision_tower.std_bias"),
    "qwen3_5": ("qwen3_5", "model.language_model.", "model.visual.merger.norm.bias"),
    "qwen3_5_moe": ("qwen3_5_moe", "model.language_model.", "model.visual.merger.norm.bias"),
} | {name: model.multimodal for name, model in MODELS.items() if model.multimodal}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def text_config(name, **changes):
    config = _COMMON | _CONFIGS[name] | changes
    return {
        key: value for key, value in config.items() if value is not None or key in ("sliding_window", "q_lora_rank")
    }


def seeded_tensors(config):
    model = BY_TYPE.get(config["model_type"])
    return (model.tensors if model else Tensors)(config)


def write_family(name, folder: Path, *, edit=None, **changes) -> Path:
    """Writes no tokenizer. `changes` go into the text config, and `edit` may change the tensors, named `model.*`."""
    config = text_config(name, **changes)
    tensors = seeded_tensors(config)
    if edit:
        edit(tensors)
    if name in _MULTIMODAL:
        whole, prefix, other = _MULTIMODAL[name]
        tensors = {prefix + key[6:] if key.startswith("model.") else key: values for key, values in tensors.items()}
        tensors[other] = np.zeros(32, np.float32)
        config = {"model_type": whole, "tie_word_embeddings": config["tie_word_embeddings"], "text_config": config}
        if whole in ("gemma3", "mistral3"):
            config["vision_config"] = _VISION
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(dict(tensors), folder / "model.safetensors")
    return folder
