"""Several drafters as one."""

import itertools
import operator
from collections.abc import Iterator

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.drafter import Drafter
from stoker.wire.control import Forget

_COMPARED_TOKENS = 8


class BestOf:
    """In each step, a sequence gets the drafter that expects the most of its tokens to be accepted."""

    def __init__(self, *drafters: Drafter) -> None:
        self._drafters = drafters
        self._chosen: dict[Sequence, Drafter] = {}

    def chances(self, sequence: Sequence) -> Iterator[float]:
        offers = []
        for drafter in self._drafters:
            chances = drafter.chances(sequence)
            first = list(itertools.islice(chances, _COMPARED_TOKENS))
            offers.append((sum(itertools.accumulate(first, operator.mul)), drafter, itertools.chain(first, chances)))
        _, self._chosen[sequence], best = max(offers, key=lambda offer: offer[0])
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
