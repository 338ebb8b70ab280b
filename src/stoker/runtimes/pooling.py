"""Loads an embedding or reranking model, and pools its hidden states."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import ENCODERS
from stoker.models.pooling import Mode, Pooling, read_pooling
from stoker.models.runtime_choice import check_pooling_model
from stoker.options import EngineOptions
from stoker.runtimes.base import Pooler, PoolInput
from stoker.runtimes.native.pooling import DecoderEmbedder, EncoderEmbedder

_POOLS: dict[Mode, Callable[[NDArray[np.float32]], NDArray[np.float32]]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.mean(axis=0),
    "lasttoken": lambda rows: rows[-1],
}


def load_pooler(checkpoint: Checkpoint, options: EngineOptions) -> Pooler:
    if (pooling := read_pooling(checkpoint)) is None:
        raise ModelError(f"{checkpoint.path} generates text; it has no modules.json that says how to pool")
    check_pooling_model(checkpoint, options, pooling.task)
    embedder = EncoderEmbedder if checkpoint.config["model_type"] in ENCODERS else DecoderEmbedder
    return _Pooler(embedder(checkpoint, options, pooling), pooling)


class _Pooler:
    def __init__(self, embedder: EncoderEmbedder | DecoderEmbedder, pooling: Pooling) -> None:
        self._embedder = embedder
        self._pooling = pooling
        self.capabilities = embedder.capabilities
        self.task = pooling.task

    def pool(self, inputs: Sequence[PoolInput]) -> NDArray[np.float32]:
        if not all(0 < len(text.tokens) <= self.capabilities.context for text in inputs):
            raise ValueError(f"an input must have 1 to {self.capabilities.context} tokens")
        vectors = np.empty((len(inputs), self._pooling.dimensions), np.float32)
        for vector, rows in zip(vectors, self._embedder.hidden_states(inputs), strict=True):
            vector[:] = np.concatenate([_POOLS[mode](rows) for mode in self._pooling.modes])
            if self._pooling.normalize:
                vector /= max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vectors
