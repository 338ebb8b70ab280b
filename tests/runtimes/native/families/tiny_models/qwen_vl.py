"""Qwen3-VL's text models."""

import numpy as np

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny_tensors import Tensors, TinyModel

_STACKS = ("experts.gate_up_proj", "experts.down_proj")


class TransposedExperts(Tensors):
    def experts(self, module, fused):
        super().experts(module, fused=True)
        self.update(transposed({name: values for name, values in self.items() if name.startswith(module)}))


def transposed(tensors):
    return {
        name: np.ascontiguousarray(values.swapaxes(1, 2)) if name.endswith(_STACKS) else values
        for name, values in tensors.items()
    }


def convert(config, tensors):
    architecture = "qwen3vlmoe" if "num_experts" in config else "qwen3vl"
    metadata, converted = convert_common(config, transposed(tensors), architecture)
    metadata[f"{architecture}.rope.dimension_sections"] = [*config["rope_scaling"]["mrope_section"], 0]
    metadata[f"{architecture}.n_deepstack_layers"] = 2
    return metadata, converted


# With other sections, llama.cpp leaves some pairs unrotated.
_TEXT = {
    "rope_theta": 500.0,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]},
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_OTHERS = ("model.language_model.", "model.visual.merger.norm.bias")
MODELS = {
    "qwen3_vl": TinyModel(
        _TEXT | {"model_type": "qwen3_vl_text", "tie_word_embeddings": True},
        convert=convert,
        multimodal=("qwen3_vl", *_OTHERS),
    ),
    "qwen3_vl_moe": TinyModel(
        _TEXT | _EXPERTS | {"model_type": "qwen3_vl_moe_text"},
        TransposedExperts,
        convert=convert,
        multimodal=("qwen3_vl_moe", *_OTHERS),
    ),
}
