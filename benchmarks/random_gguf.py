"""Writes Q8_0 GGUF files with random weights in the shapes of published models, for the benchmarks."""

import argparse
from pathlib import Path

import gguf
import numpy as np

from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write
from tests.runtimes.native.families.tiny import FULL, LINEAR
from tests.runtimes.native.families.tiny_tensors import Tensors

_COMMON = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": True}
_QWEN3 = _COMMON | {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960, "head_dim": 128}
SHAPES = {
    "Qwen3-0.6B": {
        **_QWEN3,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "Qwen3.5-0.8B": {
        **_COMMON,
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "num_hidden_layers": 24,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 6,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    "Gemma-3-1B": {
        **_COMMON,
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "max_position_embeddings": 32_768,
        "num_hidden_layers": 26,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "Qwen3-30B-A3B-6-layers": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "tie_word_embeddings": False,
        "num_hidden_layers": 6,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
_LLAMA = _COMMON | {"model_type": "llama", "max_position_embeddings": 8192, "num_attention_heads": 32}
LLAMA_SHAPES = {
    "SmolLM2-1.7B": {
        **_LLAMA,
        "vocab_size": 49_152,
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_key_value_heads": 32,
    },
    "Llama-3-8B": {
        **_LLAMA,
        "tie_word_embeddings": False,
        "vocab_size": 128_256,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
    },
}
_CODE_STD = 74  # the standard deviation of uniform signed bytes


class ShapesOnly(Tensors):
    """Small tensors have values. A matrix has only its shape, and takes no memory."""

    def add(self, name, shape, spread, mean=0.0):
        if np.ndim(shape) == 0 or name.endswith(("conv1d.weight", "mlp.gate.weight")):
            super().add(name, shape, spread, mean)
        else:
            self[name] = np.broadcast_to(np.int8(0), shape)

    def experts(self, module, fused):
        super().experts(module, fused=True)


def write_random(config, file):
    random = np.random.default_rng(0)
    metadata, tensors = convert(config, ShapesOnly(config))
    # An untied embedding can have large values, which send different tokens to different experts.
    embedding = None if config["tie_word_embeddings"] else tensors["token_embd.weight"]

    def encode(values, kind):
        if kind != gguf.GGMLQuantizationType.Q8_0:
            return values
        count = values.size // 32
        blocks = random.bit_generator.random_raw(-(-count * 34 // 8)).view(np.uint8)[: count * 34].reshape(count, 34)
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))  # no quantizer writes -128
        blocks.view(np.float16)[:, 0] = (1 if values is embedding else values.shape[-1] ** -0.5) / _CODE_STD
        return blocks

    return write(file, metadata | plain_vocabulary(config["vocab_size"]), tensors, "Q8_0", encode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.shapes:
        print(write_random(SHAPES[name], arguments.folder / f"{name}-random-Q8_0.gguf"))


if __name__ == "__main__":
    main()
