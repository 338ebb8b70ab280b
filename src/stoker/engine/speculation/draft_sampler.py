"""Draws draft tokens from a drafter's logits, and estimates how likely each is to be accepted."""

import math
from typing import NamedTuple

from cachetools import LRUCache

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.calibration import Calibration
from stoker.engine.speculation.drafter import MAX_SALTS, Draft
from stoker.runtimes.base import Runtime
from stoker.runtimes.sampling import NOT_FINITE, Logits, SampleRequest, Scoring


class _LastDraft(NamedTuple):
    calibration: Calibration
    position: int
    tokens: list[int]
    confidences: list[float]

    def calibrate(self, tokens: list[int]) -> None:
        """A token that was never verified counts too, if the sequence's `tokens` have reached its position."""
        if not self.tokens:
            self.calibration.decay()
        for depth, token in enumerate(tokens[self.position : self.position + len(self.tokens)]):
            accepted = token == self.tokens[depth]
            self.calibration.add(depth, self.confidences[depth], accepted)
            if not accepted:
                break


class DraftSampler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._calibrations = LRUCache[str, Calibration](MAX_SALTS)
        self._last_drafts: dict[Sequence, _LastDraft] = {}

    def start(self, sequence: Sequence, limit: int) -> Draft:
        """Learns from the sequence's last draft, and returns an empty one."""
        if last := self._last_drafts.get(sequence):
            last.calibrate(sequence.tokens)
            calibration = last.calibration
        else:
            calibration = self._calibrations.setdefault(sequence.request.prefix_salt, Calibration())
        draft = Draft(tokens_left=max(0, limit), next_prob=calibration.expected_prob(0))
        self._last_drafts[sequence] = _LastDraft(calibration, len(sequence.tokens), draft.tokens, [])
        return draft

    def extend(self, drafts: dict[Sequence, Draft], logits: Logits) -> None:
        """Draws one more token for each draft from its row of logits, as its sequence will at that position."""
        requests = [
            SampleRequest(sequence.draw(row, draft.tokens), Scoring(row))
            for (sequence, draft), row in zip(drafts.items(), logits, strict=True)
        ]
        for (sequence, draft), sample in zip(drafts.items(), self._runtime.sample(requests), strict=True):
            if sample.token != NOT_FINITE:
                last, depth, confidence = self._last_drafts[sequence], len(draft.tokens), math.exp(sample.logprob)
                last.confidences.append(confidence)
                draft.tokens.append(sample.token)
                draft.probs.append(last.calibration.prob(depth, confidence))
                draft.next_prob = last.calibration.expected_prob(depth + 1)
                draft.tokens_left -= 1

    def release(self, sequence: Sequence) -> None:
        self._last_drafts.pop(sequence, None)
