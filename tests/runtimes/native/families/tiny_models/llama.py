"""Ministral 3, Mixtral and Qwen2-MoE."""

import re

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny_tensors import WINDOW, Tensors, TinyModel, flatten

_YARN = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 500.0,
    "factor": 64.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _convert_ministral3(config, tensors):
    metadata, tensors = convert_common(config, tensors, "llama")
    rope = config["rope_parameters"]
    keys = {key.removeprefix("llama."): value for key, value in metadata.items() if key.startswith("llama.")} | {
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_beta_fast": rope["beta_fast"],
        "rope.scaling.yarn_beta_slow": rope["beta_slow"],
        "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
        "attention.temperature_scale": rope["llama_4_scaling_beta"],
    }
    return {"general.architecture": "mistral3"} | {f"mistral3.{key}": value for key, value in keys.items()}, tensors


class _Mixtral(Tensors):
    def feed_forward(self, module, inner):
        module = module.replace("mlp", "block_sparse_moe")
        self.linear(f"{module}.gate", self.config["num_local_experts"], self.hidden, 1.5)
        for expert in range(self.config["num_local_experts"]):
            for name, shape in {
                "w1": (inner, self.hidden),
                "w2": (self.hidden, inner),
                "w3": (inner, self.hidden),
            }.items():
                self.linear(f"{module}.experts.{expert}.{name}", *shape, 0.9)


def _convert_mixtral(config, tensors):
    def renamed(name):
        kinds = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj", "block_sparse_moe": "mlp"}
        return re.sub("|".join(kinds), lambda found: kinds[found[0]], name)

    tensors = {renamed(name): values for name, values in tensors.items()}
    return convert_common(config | {"num_experts": config["num_local_experts"]}, tensors, "llama")


class _Qwen2Moe(Tensors):
    def attention(self, module, kind, shared):
        super().attention(module, kind, shared)
        for name in (f"{module}.{letter}_proj" for letter in "qkv"):
            self.add(f"{name}.bias", len(self[f"{name}.weight"]), 0.3)


def _convert_qwen2_moe(config, tensors):
    metadata, tensors = convert_common(config, tensors, "qwen2moe")
    return metadata, {name: values[0] if "gate_inp_shexp" in name else values for name, values in tensors.items()}


MODELS = {
    "ministral3": TinyModel(
        {"model_type": "ministral3", "rope_parameters": _YARN, "sliding_window": None, "tie_word_embeddings": True},
        details={
            "the queries' scale": ("ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.0}}),
            "YaRN without a magnitude": ("ministral3", {"rope_parameters": _YARN | {"mscale_all_dim": 0.0}}),
        },
        convert=_convert_ministral3,
        multimodal=("mistral3", "language_model.model.", "vision_tower.ln_pre.weight"),
    ),
    "mixtral": TinyModel(
        {
            "model_type": "mixtral",
            "intermediate_size": 32,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "rope_theta": 500.0,
            "sliding_window": None,
        },
        _Mixtral,
        convert=_convert_mixtral,
    ),
    "qwen2_moe": TinyModel(
        {
            "model_type": "qwen2_moe",
            "head_dim": None,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 96,
            "norm_topk_prob": False,
            "rope_theta": 500.0,
            "use_sliding_window": False,
            "sliding_window": WINDOW,
            "max_window_layers": 2,
        },
        _Qwen2Moe,
        variants={"qwen2_moe_window": {"use_sliding_window": True, "norm_topk_prob": True}},
        details={"Qwen2's shared expert gate": ("qwen2_moe", flatten("shared_expert_gate.weight", 0))},
        convert=_convert_qwen2_moe,
    ),
}
