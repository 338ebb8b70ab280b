"""Logprobs and hidden states. Logprobs are the model's own, before temperature, bias and penalties."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.protocol.output import EngineOutput, TokenScore
from stoker.protocol.request import GenerationRequest, LogprobParams

Logits = NDArray[np.float32]


class NumericalError(ArithmeticError):
    """The model gave logits that are not finite."""


def best_token(logits: Logits) -> int:
    token = int(logits.argmax())  # NaN counts as the largest value.
    if not math.isfinite(logits[token]):
        raise NumericalError
    return token


def top_ids(logits: Logits, count: int) -> NDArray[np.intp]:
    """Returns the `count` likeliest ids, sorted by id. Lower ids win ties."""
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


def score(logits: Logits, token: int, alternatives: int) -> TokenScore:
    best_token(logits)  # This raises before NaN can be ranked.
    ids = top_ids(logits, alternatives) if alternatives else np.arange(0)
    ranked = ids[np.argsort(-logits[ids], kind="stable")].tolist()
    logprob, *top_logprobs = logprobs_of(logits, [token, *ranked]).tolist()
    return TokenScore(token, logprob, ranked, top_logprobs)


class LogprobsCollector:
    """Hidden states and the logprobs of fixed ids go only in the final output, so resuming recomputes them."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        self._alternatives, self._prompt_start, self._fixed_ids = request.logprobs or LogprobParams()
        last_of_prompt = len(request.prompt_ids) - 1
        self._fixed_start = self._prompt_start if self._prompt_start >= 0 else last_of_prompt
        self._next = 0 if request.return_hidden_states else self._fixed_start
        self._end = sys.maxsize if request.return_hidden_states or self._fixed_ids else last_of_prompt
        self._prompt_scores: list[TokenScore] = []
        self._scores: list[TokenScore] = []
        self._fixed: list[Logits] = []
        self._hidden: list[Logits] = []

    def next_position(self, last: int) -> int:
        """Returns the first position that is still to be recorded, or `last` if there is none."""
        return self._next if self._next < self._end else last

    def record_position(self, position: int, logits: Logits, hidden: Logits | None) -> None:
        self._next = position + 1
        if self._request.return_hidden_states and hidden is not None:
            self._hidden.append(hidden.copy())
        if self._fixed_ids and position >= self._fixed_start:
            self._fixed.append(logprobs_of(logits, self._fixed_ids))
        if 0 <= self._prompt_start <= position < len(self._request.prompt_ids) - 1:
            self._prompt_scores.append(score(logits, self._request.prompt_ids[position + 1], self._alternatives))

    def record_token(self, logits: Logits, token: int) -> None:
        if self._request.logprobs:
            self._scores.append(score(logits, token, self._alternatives))

    def move_into(self, output: EngineOutput) -> None:
        """Moves what is new into an output that has tokens or is final."""
        output.scores = self._scores
        self._scores = []
        if self._prompt_start >= 0 and output.finish_reason != "abort":
            top: list[Any] | None = None if self._alternatives else []
            first = TokenScore(self._request.prompt_ids[self._prompt_start], None, top, top)
            output.prompt_scores = [first, *self._prompt_scores]
            self._prompt_start = -1
            self._prompt_scores = []
        if output.finish_reason:
            output.token_ids_logprobs = np.stack(self._fixed) if self._fixed else None
            output.hidden_states = np.stack(self._hidden) if self._hidden else None
