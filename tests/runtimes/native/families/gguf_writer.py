"""GGUF files of every family, laid out as llama.cpp's converter does it."""

import re

import gguf
import numpy as np

from tests.runtimes.native.families import tiny_models
from tests.runtimes.native.families.gguf_conversion import convert_common


def convert(config, tensors, *, merged=True):
    """Returns a text model's metadata and tensors. Without `merged`, the delta net has the older layout."""
    if (model := tiny_models.BY_TYPE.get(config["model_type"])) and model.convert:
        return model.convert(config, tensors)
    return convert_common(config, tensors, merged=merged)


def write(file, metadata, tensors, kind="F32", encode=gguf.quantize):
    """Matrices get `kind`, or `kind[name]`, except the few that the converter keeps as floats.

    One tensor is encoded at a time.
    """
    writer = gguf.GGUFWriter(file, metadata["general.architecture"])
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in metadata.items():
        if key != "general.architecture":
            adders.get(type(value), writer.add_array)(key, value)
    kinds = {}
    for name, values in tensors.items():
        exact = values.ndim == 1 or re.search(
            r"conv1d|\.conv\.|gate_inp|patch_embd|norm|^position|_types|ssm_[ad]$|bias$", name
        )
        kinds[name] = gguf.GGMLQuantizationType["F32" if exact else kind if isinstance(kind, str) else kind[name]]
        block, size = gguf.GGML_QUANT_SIZES[kinds[name]]
        writer.add_tensor_info(name, values.shape, np.dtype(np.float32), values.size // block * size, kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, values in tensors.items():
        writer.write_tensor_data(encode(values, kinds[name]))
    writer.close()
    return file


def plain_vocabulary(size):
    """Returns a byte-level BPE vocabulary: the bytes, then merged pairs and triples, then an end token."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    tokens = [chr(code) for code in [*printable, *range(0x100, 0x200 - len(printable))]][: size - 1]
    merges = [(index // 94, index % 94) for index in range(size - 1 - len(tokens))]
    for left, right in merges:
        tokens.append(tokens[left] + tokens[right])
    fields = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*tokens, "<|im_end|>"],
        "token_type": [1] * len(tokens) + [3],
        "merges": [f"{tokens[left]} {tokens[right]}" for left, right in merges] or ["a b"],
        "bos_token_id": size - 1,
        "eos_token_id": size - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
