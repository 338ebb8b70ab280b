"""How many tokens to draft: each one more must raise the expected tokens per second."""

import heapq
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

# A draft slows every stream in its step but speeds up only its own, so the others' loss weighs more.
_BYSTANDER_WEIGHT = 1.5
_DECAY = 0.98
_PRIOR_WEIGHT = 6


class DraftCost:
    """What drafting and verifying one more token costs, as a share of a step without drafts.

    Step times drift with context length and with the machine's load, so the cost is fitted to the differences between
    consecutive steps. Without news it fades to its prior, so one bad measurement cannot switch drafting off for good.
    """

    def __init__(self, streams: int) -> None:
        self._prior = 1 / (streams + 12)  # a CPU reads the weights in about the time that it computes 12 tokens
        self._products = self._squares = 0.0

    @property
    def per_token(self) -> float:
        fitted = (self._products + _PRIOR_WEIGHT * self._prior) / (self._squares + _PRIOR_WEIGHT)
        return max(fitted, self._prior / 8)

    def observe(self, before: tuple[int, float], after: tuple[int, float]) -> None:
        """Two consecutive steps of the same streams, as (tokens drafted, seconds)."""
        (fewer, short), (more, long) = sorted([before, after])
        self._products *= _DECAY
        self._squares *= _DECAY
        if extra := more - fewer:
            plain = short / (1 + self.per_token * fewer)
            slope = (long - short) / plain / extra
            # A stall says nothing about drafts, so one pair of steps counts only for so much.
            slope, weight = min(max(slope, -self.per_token), 4 * self.per_token), min(extra, 8)
            self._products += weight * slope
            self._squares += weight


def size_drafts(
    chances: Mapping[Key, Iterator[float]], streams: int, cost: float, *, most: int, at_least_one: bool
) -> dict[Key, int]:
    """Takes tokens in order of their chance to be reached and accepted, while that pays, up to `most` in all."""
    keys = list(chances)
    heap = [(-chance, index) for index, key in enumerate(keys) if (chance := next(chances[key], 0.0))]
    heapq.heapify(heap)
    counts: dict[Key, int] = {}
    tokens, duration = 1 + _BYSTANDER_WEIGHT * (streams - 1), 1.0
    while heap and most > 0:
        negated, index = heapq.heappop(heap)
        key, gain = keys[index], -negated
        if gain / cost > tokens / duration or (at_least_one and key not in counts):
            counts[key] = counts.get(key, 0) + 1
            tokens, duration, most = tokens + gain, duration + cost, most - 1
            if chance := next(chances[key], 0.0):
                heapq.heappush(heap, (-gain * chance, index))
    return counts
