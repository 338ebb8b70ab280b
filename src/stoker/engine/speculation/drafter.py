"""The interface of a drafter, and a drafter that picks the best of several."""

import itertools
import operator
from collections.abc import Iterator
from typing import Protocol

from stoker.engine.scheduling.sequence import Sequence
from stoker.protocol.engine import Forget
from stoker.runtimes.base import Runtime
from stoker.runtimes.sampling import NOT_FINITE, Logits, SampleRequest


class Drafter(Protocol):
    def acceptance_probs(self, sequence: Sequence) -> Iterator[float]:
        """Yields each possible draft token's probability of acceptance, given that the earlier ones are accepted."""

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts up to the given count for each sequence. `acceptance_probs` must have been called for each."""

    def release(self, sequence: Sequence) -> None: ...
    def forget(self, what: Forget) -> None: ...


def extend_drafts(runtime: Runtime, logits: Logits, drafts: dict[Sequence, list[int]]) -> None:
    """Draws one more token for each draft from its row of logits, as its sequence will at that position."""
    draws = [sequence.draw(row, draft) for (sequence, draft), row in zip(drafts.items(), logits, strict=True)]
    for draft, sample in zip(drafts.values(), runtime.sample(list(map(SampleRequest, draws))), strict=True):
        draft.append(0 if sample.token == NOT_FINITE else sample.token)  # Any token is safe, since it will be verified.


_COMPARED_TOKENS = 8


class BestOf:
    """In each step, a sequence gets the drafter with the most expected accepted tokens."""

    def __init__(self, *drafters: Drafter) -> None:
        self._drafters = drafters
        self._chosen: dict[Sequence, Drafter] = {}

    def acceptance_probs(self, sequence: Sequence) -> Iterator[float]:
        candidates = []
        for drafter in self._drafters:
            probs = drafter.acceptance_probs(sequence)
            first = list(itertools.islice(probs, _COMPARED_TOKENS))
            candidates.append((sum(itertools.accumulate(first, operator.mul)), drafter, itertools.chain(first, probs)))
        _, self._chosen[sequence], best = max(candidates, key=lambda candidate: candidate[0])
        return best

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {}
        for drafter in self._drafters:
            drafts |= drafter.draft({s: count for s, count in counts.items() if self._chosen[s] is drafter})
        return drafts

    def release(self, sequence: Sequence) -> None:
        self._chosen.pop(sequence, None)
        for drafter in self._drafters:
            drafter.release(sequence)

    def forget(self, what: Forget) -> None:
        for drafter in self._drafters:
            drafter.forget(what)
