"""Gemma 2, and Gemma 4 12B, whose model type is a different one."""

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny_tensors import FULL, SLIDING, WINDOW, Tensors, TinyModel

_GEMMA = {"sliding_window": WINDOW, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}


class Gemma2Tensors(Tensors):
    def norm(self, module, size=None, mean=1.0):
        if not module.endswith(("q_norm", "k_norm")):
            self.add(f"{module}.weight", self.hidden, 0.2)


def convert_gemma2(config, tensors):
    offset = {name: values + name.endswith("norm.weight") for name, values in tensors.items()}
    metadata, converted = convert_common(config, offset)
    del metadata["gemma2.rope.freq_base"]
    metadata["gemma2.attention.sliding_window"] = config["sliding_window"]
    metadata["gemma2.attn_logit_softcapping"] = config["attn_logit_softcapping"]
    return metadata, converted


_GEMMA2 = _GEMMA | {
    "model_type": "gemma2",
    "num_hidden_layers": 3,
    "hidden_act": "gelu_pytorch_tanh",
    "rope_theta": 10000.0,
    "query_pre_attn_scalar": 32,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 6.0,
}
_UNIFIED = _GEMMA | {
    "model_type": "gemma4_unified_text",
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
MODELS = {
    "gemma2": TinyModel(
        _GEMMA2,
        Gemma2Tensors,
        details={
            "the scores' soft cap": ("gemma2", {"attn_logit_softcapping": 50.0}),
            "which layers slide": ("gemma2", {"layer_types": [FULL, SLIDING, FULL]}),
            "the query scale": ("gemma2", {"query_pre_attn_scalar": 20}),
        },
        convert=convert_gemma2,
    ),
    "gemma4_unified": TinyModel(
        _UNIFIED,
        lambda config: Tensors(config | {"model_type": "gemma4_text"}),
        convert=lambda config, tensors: convert_common(config | {"hidden_size_per_layer_input": 0}, tensors, "gemma4"),
        multimodal=("gemma4_unified", "model.language_model.", "model.vision_embedder.patch_ln1.bias"),
    ),
}
