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
    if not 0 < top_k <= len(experts):
        raise ValueError(f"num_experts_per_tok is {top_k}, but must be from 1 to {len(experts)}")
    scores = model.linear(normed, router, len(experts), model.config.hidden_size, "router")
    routing = model.graph.route(scores, top_k, np.full(len(experts), scale, np.float32), scoring)
    return model.graph.experts(normed, routing, experts, activation)
