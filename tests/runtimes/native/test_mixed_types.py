"""Files such as Unsloth's dynamic ones choose a type for each tensor."""

import itertools

import gguf
import numpy as np

from stoker.runtimes.native.self_test.data import random_matrix
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families import gguf_writer
from tests.runtimes.native.families.tiny import VOCAB, seeded_tensors, text_config

TYPES = ["Q2_K", "IQ3_S", "IQ2_XXS", "Q3_K", "IQ1_M", "IQ2_S", "IQ3_XXS", "IQ1_S", "IQ2_XS", "Q4_K", "MXFP4"]


def test_mixed_types_give_the_logits_of_their_dequantized_weights(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    experts = {"num_experts": 3, "num_experts_per_tok": 3}  # Rounding cannot change which are chosen.
    config = text_config("qwen3_moe", num_attention_heads=4, **sizes, **experts)
    metadata, tensors = gguf_writer.convert(config, seeded_tensors(config))
    metadata |= gguf_writer.plain_vocabulary(VOCAB)
    matrices = [name for name, values in tensors.items() if values.ndim > 1 and "gate_inp" not in name]
    kinds, stored = dict(zip(matrices, itertools.cycle(TYPES))), {}
    assert set(kinds.values()) == set(TYPES)
    for name, kind in kinds.items():
        shape = tensors[name].shape
        blocks = random_matrix(name, kind, tensors[name].size // shape[-1], shape[-1])
        tensors[name] = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).reshape(shape)
        stored[id(tensors[name])] = blocks

    files = (
        gguf_writer.write(tmp_path / "floats.gguf", metadata, tensors),
        gguf_writer.write(tmp_path / "mixed.gguf", metadata, tensors, kinds, lambda x, _: stored.get(id(x), x)),
    )
    expected, found = (forward(load(file, context=64, threads=1, kv_bits=16), list(range(40))) for file in files)
    assert 0 < np.abs(found - expected).mean() < 0.02 * expected.std()  # Only the matmuls' inputs are rounded.
