"""The mixture-of-experts layer."""

from collections.abc import Sequence

import numpy as np

from stoker.graph.operations import SOFTMAX, Activation, Expert, Scoring
from stoker.models.families.config import DecoderConfig
from stoker.runtimes.native.layers.builder import ModelBuilder


def mix_experts(
    model: ModelBuilder[DecoderConfig],
    normed: int,
    router: str,
    experts: Sequence[Expert],
    top_k: int,
    scoring: Scoring = SOFTMAX,
    *,
    scale: float = 1,
    activation: Activation = "silu",
) -> int:
    """Returns `scale` times the weighted sum of the experts that the module `router` chooses for each token."""
    scores = model.linear(normed, router, len(experts), model.config.hidden_size, "router")
    routing = model.graph.route(scores, top_k, np.full(len(experts), scale, np.float32), scoring)
    return model.graph.experts(normed, routing, experts, activation)


def add_shared_expert(
    model: ModelBuilder[DecoderConfig], mixed: int, normed: int, module: str, inner: int, norm: str, *, gate: str = ""
) -> int:
    """Adds to `mixed` a gated MLP that every token takes. The sigmoid of the module `gate` weights it, if given."""
    activated, down = model.gated_mlp(normed, module, inner, norm)
    if not gate:
        return model.graph.add_linear(mixed, activated, down)
    (shared,) = model.graph.linear(activated, [down])
    score = model.linear(normed, gate, 1, model.config.hidden_size, "router")
    return model.graph.pointwise(score, activation="sigmoid", times=shared, plus=mixed)
