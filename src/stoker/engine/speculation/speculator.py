"""Chooses how many tokens to draft, from their acceptance probabilities and their measured cost."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterator, Mapping

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.drafter import Drafter

_MAX_DRAFT_TOKENS = 32
# A draft slows every sequence in its step but speeds up only its own, so the other sequences' loss weighs more.
_OTHERS_WEIGHT = 1.5
_DECAY = 0.98
_PRIOR_WEIGHT = 6


class DraftCost:
    """Estimates the cost of drafting and verifying one more token, as a fraction of a step without drafts.

    Step times drift with context length and with the machine's load, so the cost is fitted to the differences between
    consecutive steps. Without new data it decays to its prior, so one bad step cannot end drafting for good.
    """

    def __init__(self, batch_size: int) -> None:
        self._prior = 1 / (batch_size + 12)  # Reading the weights costs about as much as 12 tokens.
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
    probs: Mapping[Sequence, Iterator[float]], batch_size: int, cost: float, budget: int, at_least_one: bool
) -> dict[Sequence, int]:
    """Adds the likeliest draft tokens while they raise the expected throughput, up to `budget` in all."""
    heap = [(-prob, index, sequence) for index, sequence in enumerate(probs) if (prob := next(probs[sequence], 0.0))]
    heapq.heapify(heap)
    counts: dict[Sequence, int] = {}
    tokens = 1 + _OTHERS_WEIGHT * (batch_size - 1)
    duration = 1.0
    while heap and budget > 0:
        negated, index, sequence = heapq.heappop(heap)
        gain = -negated
        if gain / cost > tokens / duration or (at_least_one and sequence not in counts):
            counts[sequence] = counts.get(sequence, 0) + 1
            tokens += gain
            duration += cost
            budget -= 1
            if prob := next(probs[sequence], 0.0):
                heapq.heappush(heap, (-gain * prob, index, sequence))
    return counts


class Speculator:
    def __init__(self, drafter: Drafter, *, always_draft: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        """With `always_draft`, a sequence gets at least one drafted token whenever the drafter has one."""
        self.drafter = drafter
        self._always_draft = always_draft
        self._clock = clock
        self._costs: dict[int, DraftCost] = {}  # for each power of two of the batch size
        self._sequences: list[Sequence] = []
        self._started = 0.0
        self._previous: tuple[int, float] | None = None

    def propose(self, sequences: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        """Returns drafts of at most `budget` tokens in all. Tokens that a grammar forces count as certain drafts."""
        if sequences != self._sequences:
            self._sequences = sequences
            self._previous = None
        forced = {s: tokens for s in sequences if s.grammar and (tokens := s.grammar.forced())}
        probs = {
            sequence: itertools.islice(
                [1.0] * len(forced[sequence]) if sequence in forced else self.drafter.acceptance_probs(sequence),
                min(sequence.tokens_left - 1, _MAX_DRAFT_TOKENS),
            )
            for sequence in sequences
            if sequence.tokens_left > 1
        }
        counts = size_drafts(probs, len(sequences), self._cost().per_token, budget, self._always_draft)
        self._started = self._clock()
        drafts = self.drafter.draft({sequence: count for sequence, count in counts.items() if sequence not in forced})
        drafts = {s: s.grammar.valid_prefix(draft) if s.grammar else draft for s, draft in drafts.items()}
        return drafts | {sequence: tokens[: counts.get(sequence, 0)] for sequence, tokens in forced.items()}

    def observe(self, drafted: int) -> None:
        """Records the duration of the step that has just run."""
        step = (drafted, self._clock() - self._started)
        if self._previous:
            self._cost().observe(self._previous, step)
        self._previous = step

    def _cost(self) -> DraftCost:
        scale = len(self._sequences).bit_length()
        if scale not in self._costs:
            self._costs[scale] = DraftCost(1 << scale - 1)
        return self._costs[scale]
