"""Gated feed-forward blocks, alone and as experts. `norm` names the module that made their input."""

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Weights
from stoker.models.families.config import DecoderConfig
from stoker.runtimes.native.layers.builder import Blocks


def gated(blocks: Blocks[DecoderConfig], normed: int, module: str, inner: int, norm: str) -> tuple[int, Weights]:
    """activation(gate(normed)) * up(normed), and the matrix that projects it down."""
    parameters, hidden = blocks.parameters, blocks.config.hidden_size
    gate, up = (parameters.linear(f"{module}.{name}_proj", inner, hidden, norm=norm) for name in ("gate", "up"))
    down = parameters.linear(f"{module}.down_proj", hidden, inner, role="down")
    return blocks.program.gated(normed, gate, up, blocks.config.activation), down


def add_dense(blocks: Blocks[DecoderConfig], x: int, layer: str) -> int:
    norm, inner = f"{layer}.post_attention_layernorm", blocks.config.intermediate_size
    return blocks.add_output(x, *gated(blocks, blocks.norm(x, norm), f"{layer}.mlp", inner, norm))


class Experts:
    """`count` blocks of width `inner`, of which each token uses `active`."""

    def __init__(self, blocks: Blocks[DecoderConfig], count: int, active: int, inner: int) -> None:
        self._blocks, self._count, self._active, self._inner = blocks, count, active, inner

    def scores(self, x: int, router: str) -> int:
        weights = self._blocks.parameters.linear(router, self._count, self._blocks.config.hidden_size, role="router")
        return self._blocks.program.linear(x, [weights])[0]

    def mix(
        self,
        normed: int,
        scores: int,
        module: str,
        norm: str,
        *,
        normalize: bool = True,
        scales: NDArray[np.float32] | None = None,
    ) -> int:
        config, program = self._blocks.config, self._blocks.program
        experts = self._blocks.parameters.experts(module, self._count, config.hidden_size, self._inner, norm=norm)
        scales = np.ones(self._count, np.float32) if scales is None else scales
        return program.moe(normed, scores, experts, scales, self._active, normalize, config.activation)
