"""Choosing the next token. The choice depends only on the logits, the earlier tokens, the seed and the position."""

import hashlib
import struct
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from stoker.engine.sampling.logprobs import Logits, best_token, top_ids
from stoker.wire.messages import SamplingParams

_GREEDY_BELOW = 1e-6
_LARGEST_FACTOR = 1e9  # keeps adjusted logits finite
_DRAW_BLOCK = 512


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) from a counter, so that a reply can resume anywhere."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class Sampler:
    """Applies the repetition penalty, then bias and the other penalties, temperature, top-k, top-p and min-p.

    Penalties are kept per vocabulary entry, so a step costs the same however long the sequence is.
    """

    def __init__(self, params: SamplingParams, seed: int, vocab_size: int, prompt: list[int]) -> None:
        self._params = params
        self._seed = seed
        self._counts: Counter[int] = Counter()
        self._bias = {
            int(token): min(max(bias, -_LARGEST_FACTOR), _LARGEST_FACTOR)
            for token, bias in (params.logit_bias or {}).items()
        }
        self._offsets: Logits | None = None
        if self._bias or params.frequency_penalty or params.presence_penalty:
            self._offsets = np.zeros(vocab_size, np.float32)
            self._offsets[list(self._bias)] = list(self._bias.values())
        self._repetition = max(params.repetition_penalty, 1 / _LARGEST_FACTOR)
        self._factors: Logits | None = None
        if self._repetition != 1:
            self._factors = np.ones(vocab_size, np.float32)
            self._factors[prompt] = self._repetition

    def record(self, token: int) -> None:
        """Count a token of the output. Only the repetition penalty also counts the prompt."""
        if self._factors is not None:
            self._factors[token] = self._repetition
        if self._offsets is not None:
            self._counts[token] += 1
            penalty = self._params.presence_penalty + self._params.frequency_penalty * self._counts[token]
            self._offsets[token] = self._bias.get(token, 0) - penalty

    def sample(
        self,
        logits: Logits,
        position: int,
        banned: frozenset[int] = frozenset(),
        allowed: NDArray[np.bool_] | None = None,
    ) -> int:
        """Where `allowed` leaves only banned tokens, the ban gives way."""
        params = self._params
        if allowed is not None and banned and np.count_nonzero(allowed) == allowed[list(banned)].sum():
            banned = frozenset()
        logits = self._adjusted(logits, banned)
        if allowed is not None:
            best_token(logits)  # the mask must not hide logits that are not numbers
            logits = np.where(allowed, logits, np.float32(-np.inf))
        best = best_token(logits)
        if params.temperature < _GREEDY_BELOW or params.top_k == 1:
            return best

        ids = top_ids(logits, params.top_k) if 0 < params.top_k < len(logits) else None
        weights = (logits if ids is None else logits[ids]) - logits[best]
        weights *= max(1 / params.temperature, 1 / _LARGEST_FACTOR)
        np.exp(weights, out=weights)
        if params.top_p < 1 or params.min_p > 0:
            kept = _likely(weights, params.top_p, params.min_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        index = _draw(weights, uniform(self._seed, position))
        return index if ids is None else int(ids[index])

    def _adjusted(self, logits: Logits, banned: frozenset[int]) -> Logits:
        if self._factors is not None:
            logits = np.where(logits > 0, logits / self._factors, logits * self._factors)
        if self._offsets is not None:
            logits = logits + self._offsets
        if banned:
            logits = logits.copy()
            logits[list(banned)] = -np.inf
        return logits


def _likely(weights: Logits, top_p: float, min_p: float) -> NDArray[np.intp]:
    """The indices that top-p and min-p keep, given weights whose largest is 1."""
    if top_p == 1:
        return np.flatnonzero(weights >= min_p)
    total = float(weights.sum())
    # Weights below this cannot add up to the share that top-p leaves out, so none of them is needed.
    indices = np.flatnonzero(weights >= max(min_p, min(1, (1 - top_p) * total / len(weights))))
    weights = weights[indices]

    # Positive floats order like their bits. A histogram of the top bits finds the one bin that has to be sorted.
    bins = (np.float32(1).view(np.int32) - weights.view(np.int32)) >> 19
    mass = np.bincount(bins, weights).cumsum()
    edge = int(mass.searchsorted(top_p * total))
    kept = bins < edge
    inside = np.flatnonzero(bins == edge)
    inside = inside[np.argsort(-weights[inside], kind="stable")]
    missing = top_p * total - (mass[edge - 1] if edge else 0)
    kept[inside[: weights[inside].cumsum(dtype=np.float64).searchsorted(missing) + 1]] = True
    return indices[kept]


def _draw(weights: Logits, fraction: float) -> int:
    """The index at which the running sum passes `fraction` of the total: first its block, then its place there."""
    start = 0
    if len(weights) > 4 * _DRAW_BLOCK:
        block, fraction = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _DRAW_BLOCK)), fraction)
        start = block * _DRAW_BLOCK
        weights = weights[start : start + _DRAW_BLOCK]
    return start + _locate(weights, fraction)[0]


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    sums = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 2**-40) * sums[-1]
    index = int(sums.searchsorted(target, side="right"))
    before = sums[index - 1] if index else 0
    return index, (target - before) / (sums[index] - before)
