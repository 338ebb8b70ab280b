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


def score(logits: Logits, token: int, alternatives: int) -> Score:
    shifted = logits - logits[best_token(logits)]
    log_total = np.float32(math.log(np.exp(shifted).sum()))
    ids = top_ids(logits, alternatives) if alternatives else np.arange(0)
    ids = ids[np.argsort(-logits[ids], kind="stable")]
    return Score(float(shifted[token] - log_total), (shifted[ids] - log_total).tolist(), ids.tolist())
