"""Runs the drafters, and chooses the tokens that a step verifies."""

import time
from collections.abc import Callable
from typing import Literal

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.candidates import Candidates
from stoker.engine.speculation.cost import DraftCost
from stoker.engine.speculation.drafter import Draft, Drafter
from stoker.engine.speculation.sizing import DraftSizer
from stoker.protocol.engine import Forget

_MAX_DRAFT_TOKENS = 32


class Speculator:
    def __init__(
        self,
        *drafters: Drafter,
        always_draft: bool | Literal["alone"],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """With `always_draft`, a sequence gets at least one drafted token whenever a drafter has one.

        With "alone", that holds only in a step without other sequences.
        """
        self.drafters = drafters
        self._always_draft = always_draft
        self._clock = clock
        self._costs: dict[int, DraftCost] = {}  # for each power of two of the batch size
        self._sequences: list[Sequence] = []
        self._pass_seconds: list[float] = []
        self._started = 0.0
        self._previous: tuple[int, float] | None = None

    def propose(self, sequences: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        """Returns drafts of at most `budget` tokens in all. Tokens that a grammar forces count as certain drafts."""
        if sequences != self._sequences:
            self._sequences = sequences
            self._previous = None
        self._pass_seconds = []
        cost = self._cost()
        at_least_one = len(sequences) == 1 if self._always_draft == "alone" else self._always_draft
        sizer = DraftSizer(len(sequences), cost.per_token, cost.per_pass, budget, at_least_one)
        forced, candidates = self._start(sequences, sizer)
        passes = 0
        while growing := sizer.worth_extending(forced | {s: own.to_extend() for s, own in candidates.items()}, passes):
            self._extend(candidates, growing)
            passes += 1
        for own in candidates.values():
            own.stop_growth()
        drafts = forced | {sequence: own.best() for sequence, own in candidates.items()}
        plan = sizer.plan({sequence: draft.probs for sequence, draft in drafts.items()}, passes)
        chosen = {sequence: drafts[sequence].tokens[:count] for sequence, count in plan.counts.items()}
        chosen |= {s: s.grammar.valid_prefix(tokens) for s, tokens in chosen.items() if s.grammar and s not in forced}
        self._started = self._clock()
        return chosen

    def observe(self, drafted: int) -> None:
        """Records the duration of the step that has just run."""
        step = (drafted, self._clock() - self._started)
        cost = self._cost()
        if self._previous:
            cost.observe_steps(self._previous, step)
        cost.observe_passes(self._pass_seconds, step)
        self._previous = step

    def release(self, sequence: Sequence) -> None:
        for drafter in self.drafters:
            drafter.release(sequence)

    def forget(self, what: Forget) -> None:
        for drafter in self.drafters:
            drafter.forget(what)

    def _start(
        self, sequences: list[Sequence], sizer: DraftSizer
    ) -> tuple[dict[Sequence, Draft], dict[Sequence, Candidates]]:
        """Returns the drafts that grammars force, and each drafter's draft for the other sequences."""
        forced = {}
        candidates = {}
        for sequence in sequences:
            limit = min(sequence.tokens_left - 1, _MAX_DRAFT_TOKENS)
            if limit <= 0:
                continue
            if sequence.grammar and (tokens := sequence.grammar.forced()[:limit]):
                forced[sequence] = Draft(tokens, [1.0] * len(tokens))
            else:
                drafts = {drafter: drafter.start(sequence, limit) for drafter in self.drafters}
                candidates[sequence] = Candidates(drafts, sizer)
        return forced, candidates

    def _extend(self, candidates: dict[Sequence, Candidates], growing: dict[Sequence, Draft]) -> None:
        """A draft that gains no token in a pass is final, so those that can still grow are equally long."""
        lengths = {sequence: len(draft.tokens) for sequence, draft in growing.items()}
        started = self._clock()
        for drafter in self.drafters:
            if drafts := {s: draft for s, draft in growing.items() if candidates[s].drafts.get(drafter) is draft}:
                drafter.extend(drafts)
        grown = {sequence: draft for sequence, draft in growing.items() if len(draft.tokens) > lengths[sequence]}
        if grown:  # A pass that only catches up on a prompt says nothing about later ones.
            self._pass_seconds.append(self._clock() - started)
        for sequence, own in candidates.items():
            if sequence in grown:
                own.keep_agreeing(grown[sequence].tokens)
            else:
                own.stop_growth()

    def _cost(self) -> DraftCost:
        scale = len(self._sequences).bit_length()
        if scale not in self._costs:
            self._costs[scale] = DraftCost(1 << scale - 1)
        return self._costs[scale]
