"""Logprobs and hidden states. Logprobs are the model's own, before temperature, bias and penalties."""

import sys
from typing import Any

import numpy as np

from stoker.protocol.output import EngineOutput, TokenScore
from stoker.protocol.request import GenerationRequest, LogprobParams
from stoker.runtimes.sampling import Logits, Sample, Scoring


class LogprobsCollector:
    """Hidden states and the logprobs of fixed ids go only in the final output, so resuming recomputes them."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        self._alternatives, self._prompt_start, fixed_ids = request.logprobs or LogprobParams()
        self._fixed_ids = np.array(fixed_ids, np.int32) if fixed_ids else None
        last_of_prompt = len(request.prompt_ids) - 1
        self._fixed_start = self._prompt_start if self._prompt_start >= 0 else last_of_prompt
        self._next = 0 if request.return_hidden_states else self._fixed_start
        self.recorded_end = sys.maxsize if request.return_hidden_states or fixed_ids else last_of_prompt
        self._prompt_scores: list[TokenScore] = []
        self._scores: list[TokenScore] = []
        self._fixed: list[Logits] = []
        self._hidden: list[Logits] = []

    def next_position(self, last: int) -> int:
        """Returns the first position that is still to be recorded, or `last` if there is none."""
        return self._next if self._next < self.recorded_end else last

    def scoring(self, position: int, logits: Logits, *, draws: bool) -> Scoring | None:
        ids = self._fixed_ids if position >= self._fixed_start else None
        if self._scores_prompt(position):
            return Scoring(logits, self._request.prompt_ids[position + 1], self._alternatives, ids)
        if draws and self._request.logprobs:
            return Scoring(logits, 0, self._alternatives, ids)
        return None if ids is None else Scoring(logits, ids=ids)

    def record(self, position: int, sample: Sample, hidden: Logits | None, *, drawn: bool) -> None:
        self._next = position + 1
        if self._request.return_hidden_states and hidden is not None:
            self._hidden.append(hidden.copy())
        if sample.id_logprobs:
            self._fixed.append(np.array(sample.id_logprobs, np.float32))
        if self._request.logprobs and (drawn or self._scores_prompt(position)):
            score = TokenScore(sample.token, sample.logprob, sample.top_ids, sample.top_logprobs)
            (self._scores if drawn else self._prompt_scores).append(score)

    def _scores_prompt(self, position: int) -> bool:
        return 0 <= self._prompt_start <= position < len(self._request.prompt_ids) - 1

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
