"""The model's own log-probabilities, before temperature, bias and penalties."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class NumericalError(ArithmeticError):
    """The model gave logits that are not numbers."""


class Score(NamedTuple):
    logprob: float
    top_logprobs: list[float]
    top_ids: list[int]


def best_token(logits: Logits) -> int:
    token = int(logits.argmax())  # a NaN counts as the largest
    if not math.isfinite(logits[token]):
        raise NumericalError
    return token


def top_ids(logits: Logits, count: int) -> NDArray[np.intp]:
    """The best `count` ids in rising order of id. Among equals, lower ids win."""
    if count >= len(logits):
        return np.arange(len(logits))
    cutoff = np.partition(logits, -count)[-count]
    ids = np.flatnonzero(logits >= cutoff)
    if surplus := len(ids) - count:
        ids = np.delete(ids, np.flatnonzero(logits[ids] == cutoff)[-surplus:])
    return ids


def logprobs_of(logits: Logits, ids: list[int]) -> Logits:
    shifted = logits - logits[best_token(logits)]
    return np.asarray(shifted[ids] - np.float32(math.log(np.exp(shifted).sum())))


def score(logits: Logits, token: int, alternatives: int) -> Score:
    best_token(logits)  # nothing can be ranked among logits that are not numbers
    ids = top_ids(logits, alternatives) if alternatives else np.arange(0)
    ranked = ids[np.argsort(-logits[ids], kind="stable")].tolist()
    logprob, *top = logprobs_of(logits, [token, *ranked]).tolist()
    return Score(logprob, top, ranked)
