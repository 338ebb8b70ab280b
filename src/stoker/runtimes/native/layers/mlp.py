"""Gated MLPs, dense or as a mixture of experts. `norm` names the module that produces their input."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Weights
from stoker.models.families.config import DecoderConfig
from stoker.runtimes.native.layers.builder import ModelBuilder

AddMlp = Callable[
    [ModelBuilder[Any], int, str], int
]  # takes the residual stream and a layer's name, as `add_dense` does


def gated(builder: ModelBuilder[DecoderConfig], normed: int, module: str, inner: int, norm: str) -> tuple[int, Weights]:
    """Returns activation(gate(normed)) * up(normed), and the down projection."""
    parameters, hidden = builder.parameters, builder.config.hidden_size
    gate, up = (parameters.linear(f"{module}.{name}_proj", inner, hidden, norm=norm) for name in ("gate", "up"))
    down = parameters.linear(f"{module}.down_proj", hidden, inner, role="down")
    return builder.program.gated(normed, gate, up, builder.config.activation), down


def add_dense(builder: ModelBuilder[DecoderConfig], x: int, layer: str) -> int:
    norm = f"{layer}.post_attention_layernorm"
    inner = builder.config.intermediate_size
    return builder.add_output(x, *gated(builder, builder.norm(x, norm), f"{layer}.mlp", inner, norm))


class Experts:
    """`count` MLPs of width `inner`, of which each token uses `active`."""

    def __init__(self, builder: ModelBuilder[DecoderConfig], count: int, active: int, inner: int) -> None:
        self._builder = builder
        self._count = count
        self._active = active
        self._inner = inner

    def scores(self, x: int, router: str) -> int:
        weights = self._builder.parameters.linear(router, self._count, self._builder.config.hidden_size, role="router")
        return self._builder.program.linear(x, [weights])[0]

    def apply(
        self,
        normed: int,
        scores: int,
        module: str,
        norm: str,
        *,
        normalize: bool = True,
        scales: NDArray[np.float32] | None = None,
    ) -> int:
        config, program = self._builder.config, self._builder.program
        experts = self._builder.parameters.experts(module, self._count, config.hidden_size, self._inner, norm=norm)
        scales = np.ones(self._count, np.float32) if scales is None else scales
        return program.moe(normed, scores, experts, scales, self._active, normalize, config.activation)
