"""What a request wants to know beside its tokens: logprobs, the scores of fixed ids, and hidden states."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row
from stoker.wire.tensors import Tensor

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


class LogprobsCollector:
    """The wire has no column for the last two. They go whole in the final row, so a resumed request redoes them."""

    def __init__(self, request: GenerateRequest, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._alternatives = request.top_logprobs_num if request.return_logprob else None
        self._score_from = request.logprob_start_len if request.return_logprob else -1
        self._fixed_ids = request.token_ids_logprob if request.return_logprob else None
        self._fixed_from = self._score_from if self._score_from >= 0 else prompt_length - 1
        self.wants_hidden = request.return_hidden_states
        self._next = 0 if self.wants_hidden else self._fixed_from
        self._until = sys.maxsize if self.wants_hidden or self._fixed_ids else prompt_length - 1
        self._prompt_scores: list[Score] = []
        self._scores: list[Score] = []
        self._fixed: list[Logits] = []
        self._hidden: list[Logits] = []

    def first_wanted(self, last: int) -> int:
        """The first position that is still to be seen, or else the `last`."""
        return self._next if self._next < self._until else last

    def see(self, position: int, logits: Logits, hidden: Logits | None, tokens: list[int]) -> None:
        self._next = position + 1
        if self.wants_hidden and hidden is not None:
            self._hidden.append(hidden.copy())
        if self._fixed_ids and position >= self._fixed_from:
            self._fixed.append(logprobs_of(logits, self._fixed_ids))
        if 0 <= self._score_from <= position < self._prompt_length - 1:
            self._prompt_scores.append(score(logits, tokens[position + 1], self._alternatives or 0))

    def see_choice(self, logits: Logits, token: int) -> None:
        if self._alternatives is not None:
            self._scores.append(score(logits, token, self._alternatives))

    def fill(self, row: Row, tokens: list[int]) -> None:
        """Move what is new into a row that has tokens or is final."""
        if self._scores:
            row.logprobs, row.logprob_ids = [entry.logprob for entry in self._scores], row.token_ids
            if self._alternatives:
                row.top_logprobs = [entry.top_logprobs for entry in self._scores]
                row.top_ids = [entry.top_ids for entry in self._scores]
            self._scores = []
        if self._score_from >= 0 and row.finish_reason != "abort":
            row.prompt_logprobs = [None, *(entry.logprob for entry in self._prompt_scores)]
            row.prompt_logprob_ids = tokens[self._score_from : self._prompt_length]
            if self._alternatives:
                row.prompt_top_logprobs = [None, *(entry.top_logprobs for entry in self._prompt_scores)]
                row.prompt_top_ids = [None, *(entry.top_ids for entry in self._prompt_scores)]
            self._score_from, self._prompt_scores = -1, []

    def details(self) -> dict[str, Any]:
        tables = {"token_ids_logprobs": self._fixed, "hidden_states": self._hidden}
        return {name: Tensor.of(np.stack(rows)) for name, rows in tables.items() if rows}
