"""The interface of a drafter, and a drafter that picks the best of several."""

import itertools
import operator
from collections.abc import Iterator
from typing import Protocol

from stoker.engine.scheduling.sequence import Sequence
from stoker.protocol.engine import Forget


class Drafter(Protocol):
    def acceptance_probs(self, sequence: Sequence) -> Iterator[float]:
        """Yields each possible draft token's probability of acceptance, given that the earlier ones are accepted."""

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts up to the given count for each sequence. `acceptance_probs` must have been called for each."""

    def release(self, sequence: Sequence) -> None: ...
    def forget(self, what: Forget) -> None: ...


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
