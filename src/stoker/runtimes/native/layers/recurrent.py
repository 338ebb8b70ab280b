"""What the graphs of delta nets, Mamba-2 layers and gated convolutions have in common."""

from typing import Any

import numpy as np

from stoker.graph.operations import Activation, Floats
from stoker.portable_math import exp
from stoker.runtimes.native.layers.builder import ModelBuilder


def convolve(model: ModelBuilder[Any], x: int, module: str, taps: int, activation: Activation) -> int:
    """Applies a causal convolution to each column, with the module's bias if it has one."""
    params, channels = model.params, model.graph.buffers[x].width
    weight = params.array(f"{module}.weight", channels, 1, taps)[:, 0].T
    bias = params.array(f"{module}.bias", channels) if f"{module}.bias" in params.tensors else None
    return model.graph.convolution(x, weight, activation, bias)


def decay_rates_and_biases(model: ModelBuilder[Any], module: str, heads: int) -> tuple[Floats, Floats]:
    rates = model.params.array(f"{module}.A_log", heads)
    if not model.params.is_gguf:  # GGUF files already hold -exp(A_log)
        rates = np.array([-exp(a_log) for a_log in rates.tolist()], np.float32)
    return rates, model.params.array(f"{module}.dt_bias", heads)
