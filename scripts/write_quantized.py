"""Rewrite the expected weights of the quantized test matrices. Needs transformers, compressed-tensors and mlx-lm.

Run from the project's root: python -m scripts.write_quantized
"""

import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from mlx_lm.utils import _transform_awq_weights
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.formats.quantized_cases import CASES, EXPECTED, SAMPLED, stored, write_tensors


def decode(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Any:
    method = config.get("quant_method")
    if method == "compressed-tensors":
        compressor = BaseCompressor.get_value_from_registry(config["format"])
        return compressor.decompress(tensors, QuantizationScheme(**config["config_groups"]["group_0"]))[
            "weight"
        ].float()
    if method == "fp8":
        return Fp8Dequantize(None)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"], torch.float32)
    if method == "mxfp4":
        return convert_moe_packed_tensors(tensors["blocks"], tensors["scales"], dtype=torch.float32).transpose(1, 2)
    arrays = {f"m.{name}": mx.array(tensor.numpy()) for name, tensor in tensors.items()}
    if method == "awq":
        arrays, config = _transform_awq_weights(arrays, config)
    weights = mx.dequantize(arrays["m.weight"], arrays["m.scales"], arrays.get("m.biases"), **config)
    return weights.astype(mx.float32)


def expected_weights(name: str, file: Path) -> Any:
    """The scales are widened first, because the libraries round each product to the scales' type."""
    write_tensors(file, stored(name))
    halves = (torch.float16, torch.bfloat16)
    tensors = {key[1:]: one.float() if one.dtype in halves else one for key, one in load_file(file).items()}
    return np.asarray(decode(CASES[name].config, tensors)).reshape(-1)[SAMPLED]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        names = [name for name in CASES if not name.startswith("gptq")]  # transformers has no reader of its own
        np.savez_compressed(EXPECTED, **{name: expected_weights(name, Path(folder) / "file") for name in names})
