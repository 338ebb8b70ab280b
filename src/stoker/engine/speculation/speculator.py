"""Asks a drafter for as many tokens as raise throughput, and measures what they cost."""

import itertools
import time
from collections.abc import Callable

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.drafter import Drafter
from stoker.engine.speculation.sizing import DraftCost, size_drafts

_MAX_DRAFT_TOKENS = 32


class Speculator:
    def __init__(self, drafter: Drafter, *, always_draft: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        """With `always_draft`, a sequence gets at least one drafted token whenever the drafter has one."""
        self.drafter = drafter
        self._always_draft = always_draft
        self._clock = clock
        self._costs: dict[int, DraftCost] = {}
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
                iter([1.0] * len(forced[sequence])) if sequence in forced else self.drafter.acceptance_probs(sequence),
                min(sequence.remaining - 1, _MAX_DRAFT_TOKENS),
            )
            for sequence in sequences
            if sequence.remaining > 1
        }
        counts = size_drafts(
            probs, len(sequences), self._cost().per_token, budget=budget, at_least_one=self._always_draft
        )
        self._started = self._clock()
        drafts = self.drafter.draft({sequence: count for sequence, count in counts.items() if sequence not in forced})
        drafts = {s: s.grammar.valid_prefix(draft) if s.grammar else draft for s, draft in drafts.items()}
        return drafts | {sequence: tokens[: counts.get(sequence, 0)] for sequence, tokens in forced.items()}

    def observe(self, drafted: int) -> None:
        """Records that the step has run, with so many draft tokens."""
        step = (drafted, self._clock() - self._started)
        if self._previous:
            self._cost().observe(self._previous, step)
        self._previous = step

    def _cost(self) -> DraftCost:
        scale = len(self._sequences).bit_length()
        if scale not in self._costs:
            self._costs[scale] = DraftCost(1 << scale - 1)
        return self._costs[scale]
