"""Samples the next token. The result depends only on the logits, the earlier tokens, the seed and the position."""

import hashlib
import struct
from collections import Counter
from typing import cast

import numpy as np
from numpy.typing import NDArray

from stoker.engine.sampling.logprobs import Logits, best_token, top_ids
from stoker.protocol.sampling import SAMPLER_DEFAULTS, SamplerParams

Mask = NDArray[np.bool_]
Ids = NDArray[np.intp]
_GREEDY_BELOW = 1e-6
_MAX_FACTOR = 1e9  # This keeps adjusted logits finite.
_DRAW_CHUNK = 512


def uniform(seed: int, position: int) -> float:
    """Returns a counter-based random number in [0, 1), so that a reply can resume at any position."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class LogitBias:
    """The choices of a request share one."""

    def __init__(self, given: dict[int, float], vocab_size: int) -> None:
        self._given = given
        self.offsets: Logits | None = None
        if given:
            self.offsets = np.zeros(vocab_size, np.float32)
            self.offsets[list(given)] = np.clip(list(given.values()), -_MAX_FACTOR, _MAX_FACTOR)

    def __getitem__(self, token: int) -> float:
        return min(max(self._given.get(token, 0), -_MAX_FACTOR), _MAX_FACTOR)


class Sampler:
    """Applies the repetition penalty, then bias and the other penalties, temperature, top-k, top-p and min-p.

    Penalties are kept per vocabulary entry, so a step costs the same however long the sequence is.
    """

    def __init__(self, params: SamplerParams, bias: LogitBias, seed: int, vocab_size: int, prompt: list[int]) -> None:
        self._params = params = cast(SamplerParams, SAMPLER_DEFAULTS | dict(params))
        self._seed = seed
        self._counts: Counter[int] = Counter()
        self._bias = bias
        self._offsets = bias.offsets
        if params["frequency_penalty"] or params["presence_penalty"]:
            self._offsets = np.zeros(vocab_size, np.float32) if bias.offsets is None else bias.offsets.copy()
        self._repetition = max(params["repetition_penalty"], 1 / _MAX_FACTOR)
        self._factors: Logits | None = None
        if self._repetition != 1:
            self._factors = np.ones(vocab_size, np.float32)
            self._factors[prompt] = self._repetition

    def record(self, token: int) -> None:
        """Counts an output token for the penalties. Only the repetition penalty also counts the prompt."""
        if self._factors is not None:
            self._factors[token] = self._repetition
        if self._offsets is not None and self._offsets is not self._bias.offsets:
            self._counts[token] += 1
            penalty = self._params["presence_penalty"] + self._params["frequency_penalty"] * self._counts[token]
            self._offsets[token] = self._bias[token] - penalty

    def sample(self, logits: Logits, position: int, banned: Ids | None = None, allowed: Mask | None = None) -> int:
        """The ban is ignored if the mask `allowed` leaves only banned tokens."""
        params = self._params
        if allowed is not None and banned is not None and np.count_nonzero(allowed) == allowed[banned].sum():
            banned = None
        logits = self._adjusted(logits, banned)
        if allowed is not None:
            best_token(logits)  # This raises before the mask can hide a NaN.
            logits = np.where(allowed, logits, np.float32(-np.inf))
        best = best_token(logits)
        if params["temperature"] < _GREEDY_BELOW or params["top_k"] == 1:
            return best

        ids = top_ids(logits, params["top_k"]) if 0 < params["top_k"] < len(logits) else None
        weights = (logits if ids is None else logits[ids]) - logits[best]
        weights *= max(1 / params["temperature"], 1 / _MAX_FACTOR)
        np.exp(weights, out=weights)
        if params["top_p"] < 1 or params["min_p"] > 0:
            kept = _top_p_min_p(weights, params["top_p"], params["min_p"])
            ids = kept if ids is None else ids[kept]
            weights = weights[kept]
        index = _draw(weights, uniform(self._seed, position))
        return index if ids is None else int(ids[index])

    def _adjusted(self, logits: Logits, banned: Ids | None) -> Logits:
        if self._factors is not None:
            logits = np.where(logits > 0, logits / self._factors, logits * self._factors)
        if self._offsets is not None:
            logits = logits + self._offsets
        if banned is not None:
            logits = logits.copy()
            logits[banned] = -np.inf
        return logits


def _top_p_min_p(weights: Logits, top_p: float, min_p: float) -> NDArray[np.intp]:
    """Returns the indices that top-p and min-p keep, given weights whose largest is 1."""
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
    """Returns the index at which the running sum passes `fraction` of the total. It finds the chunk first."""
    start = 0
    if len(weights) > 4 * _DRAW_CHUNK:
        chunk, fraction = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _DRAW_CHUNK)), fraction)
        start = chunk * _DRAW_CHUNK
        weights = weights[start : start + _DRAW_CHUNK]
    return start + _locate(weights, fraction)[0]


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    sums = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 2**-40) * sums[-1]
    index = int(sums.searchsorted(target, side="right"))
    before = sums[index - 1] if index else 0
    return index, (target - before) / (sums[index] - before)
