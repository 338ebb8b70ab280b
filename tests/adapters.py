"""Seeded LoRA adapters, written as peft and llama.cpp's converter write them."""

import json
import zlib
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from stoker.models.reader import open_checkpoint
from tests.runtimes.native.families import gguf_conversion
from tests.runtimes.native.families.gguf_writer import write

EXPECTED = Path(__file__).parent / "data" / "expected_lora.npz"
# `scripts/write_expected_lora.py` records peft's logprobs for the 135M model with each of these settings.
PEFT_VARIANTS = {
    "plain": {"r": 16, "lora_alpha": 32},
    "patterns": {
        "r": 6,
        "lora_alpha": 4,
        "use_rslora": True,
        "rank_pattern": {"layers.3.self_attn.v_proj": 2, "v_proj": 9, r"^model\.layers\.1\d\.mlp\.up_proj": 20},
        "alpha_pattern": {"down_proj": 9, "proj": 100},  # A part of a name matches nothing.
    },
}


def linear_shapes(model):
    """Returns the shape of each linear layer in a safetensors checkpoint's blocks."""
    tensors = open_checkpoint(model).tensors.items()
    weights = {name.removesuffix(".weight"): one.shape for name, one in tensors if name.endswith(".weight")}
    return {name: shape for name, shape in weights.items() if len(shape) == 2 and name.startswith("model.layers.")}


def seeded_factors(shapes, rank=4, seed=0, gain=0.1):
    """Returns each module's (a, b). `rank` may be a function of the module's name."""
    factors = {}
    for name, (rows, columns) in shapes.items():
        random = np.random.RandomState([seed, zlib.crc32(name.encode())])  # Its stream is frozen.
        size = rank(name) if callable(rank) else rank
        a, b = random.uniform(-1, 1, (size, columns)), random.uniform(-1, 1, (rows, size))
        factors[name] = np.float32(a * np.sqrt(3 / columns)), np.float32(b * gain * np.sqrt(3 / size))
    return factors


def write_peft(folder, factors, extra_tensors=None, **settings):
    """By default the scale is 1."""
    rank = len(next(iter(factors.values()))[0])
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "bias": "none"} | settings
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": values
        for name, pair in factors.items()
        for letter, values in zip("AB", pair, strict=True)
    }
    save_file(tensors | (extra_tensors or {}), folder / "adapter_model.safetensors")
    return folder


def write_gguf_adapter(file, config, factors, kind="F32", **keys):
    """The converter reorders the rows of b, or the columns of a, as it does those of the whole matrix."""
    architecture = gguf_conversion.ARCHITECTURES.get(config["model_type"], config["model_type"])
    (member,) = (member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.TensorNameMap(member, config["num_hidden_layers"]), {}
    for name, pair in factors.items():
        for letter, values in zip("ab", pair, strict=True):
            reordered = (letter == "a") == name.endswith("linear_attn.out_proj")
            stored = (
                gguf_conversion._stored_values(architecture, config, f"{name}.weight", values) if reordered else values
            )
            tensors[f"{names.get_name(name)}.weight.lora_{letter}"] = np.ascontiguousarray(stored)
    rank = len(next(iter(factors.values()))[0])
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return write(file, metadata | {"adapter.lora.alpha": float(rank)} | keys, tensors, kind)


def write_seeded(folder, model, seed=0, gain=0.5, **settings):
    return write_peft(folder, seeded_factors(linear_shapes(model), seed=seed, gain=gain), **settings)


def patterned_rank(name):
    """The ranks that the variant "patterns" gives."""
    layer = int(name.split(".")[2])
    if name.endswith("v_proj"):
        return 2 if layer == 3 else 9
    return 20 if name.endswith("up_proj") and 10 <= layer < 20 else 6


def write_variant(folder, model, name):
    factors = seeded_factors(linear_shapes(model), 16 if name == "plain" else patterned_rank, gain=0.1)
    return write_peft(folder, factors, target_modules="all-linear", **PEFT_VARIANTS[name])
