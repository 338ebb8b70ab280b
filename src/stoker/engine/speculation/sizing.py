"""Chooses how many tokens to draft. Each further token must raise the expected tokens per second."""

import heapq
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

# A draft slows every sequence in its step but speeds up only its own, so the other sequences' loss weighs more.
_OTHERS_WEIGHT = 1.5
_DECAY = 0.98
_PRIOR_WEIGHT = 6


class DraftCost:
    """Estimates the cost of drafting and verifying one more token, as a fraction of a step without drafts.

    Step times drift with context length and with the machine's load, so the cost is fitted to the differences between
    consecutive steps. Without new data it decays to its prior, so one bad measurement cannot switch drafting off for good.
    """

    def __init__(self, sequences: int) -> None:
        self._prior = 1 / (sequences + 12)  # Reading the weights costs about as much as 12 tokens.
        self._products = self._squares = 0.0

    @property
    def per_token(self) -> float:
        fitted = (self._products + _PRIOR_WEIGHT * self._prior) / (self._squares + _PRIOR_WEIGHT)
        return max(fitted, self._prior / 8)

    def observe(self, before: tuple[int, float], after: tuple[int, float]) -> None:
        """Takes two consecutive steps of the same sequences, each as (tokens drafted, seconds)."""
        (fewer, short), (more, long) = sorted([before, after])
        self._products *= _DECAY
        self._squares *= _DECAY
        if extra := more - fewer:
            plain = short / (1 + self.per_token * fewer)
            slope = (long - short) / plain / extra
            # A stall says nothing about drafts, so the effect of one pair of steps is limited.
            slope = min(max(slope, -self.per_token), 4 * self.per_token)
            weight = min(extra, 8)
            self._products += weight * slope
            self._squares += weight


def size_drafts(
    probs: Mapping[Key, Iterator[float]], sequences: int, cost: float, *, budget: int, at_least_one: bool
) -> dict[Key, int]:
    """Adds the likeliest draft tokens while they raise the expected throughput, up to `budget` in all."""
    keys = list(probs)
    heap = [(-prob, index) for index, key in enumerate(keys) if (prob := next(probs[key], 0.0))]
    heapq.heapify(heap)
    counts: dict[Key, int] = {}
    tokens = 1 + _OTHERS_WEIGHT * (sequences - 1)
    duration = 1.0
    while heap and budget > 0:
        negated, index = heapq.heappop(heap)
        key = keys[index]
        gain = -negated
        if gain / cost > tokens / duration or (at_least_one and key not in counts):
            counts[key] = counts.get(key, 0) + 1
            tokens += gain
            duration += cost
            budget -= 1
            if prob := next(probs[key], 0.0):
                heapq.heappush(heap, (-gain * prob, index))
    return counts
