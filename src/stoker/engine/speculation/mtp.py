"""Drafting with the model's own multi-token-prediction head."""

from collections.abc import Iterator
from typing import cast

from stoker.engine.scheduling.sequence import Sequence
from stoker.runtimes.base import Runtime, SupportsMTP
from stoker.wire.control import Forget

_DEEPEST = 8
_PRIOR_CHANCE, _PRIOR_WEIGHT, _DECAY = 0.6, 3, 0.98


class MTPDrafter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._hits, self._trials = [0.0] * _DEEPEST, [0.0] * _DEEPEST
        self._last_drafts: dict[Sequence, tuple[int, list[int]]] = {}  # each with its position

    def chances(self, sequence: Sequence) -> Iterator[float]:
        start, draft = self._last_drafts.pop(sequence, (0, []))
        # Old outcomes fade even without new ones, so drafting is tried again after it has stopped.
        self._hits, self._trials = ([count * _DECAY for count in counts] for counts in (self._hits, self._trials))
        for depth, (guess, token) in enumerate(zip(draft, sequence.tokens[start : start + _DEEPEST], strict=False)):
            self._trials[depth] += 1
            if guess != token:
                break
            self._hits[depth] += 1
        return self._by_depth()

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # The first guess needs no room beyond what the step has.
        counts = {s: n if self._runtime.reserve(s.state, len(s.tokens) + n - 1) else 1 for s, n in counts.items()}
        chains = {sequence: sequence.tokens[-1:] for sequence in counts}
        for ahead in range(max(counts.values(), default=0)):
            active = [sequence for sequence, count in counts.items() if count > ahead]
            states, tokens = [s.state for s in active], [chains[s][-1] for s in active]
            for sequence, logits in zip(
                active, cast(SupportsMTP, self._runtime).predict(states, tokens, ahead), strict=True
            ):
                chains[sequence].append(sequence.guess(logits, ahead))
        self._last_drafts |= {sequence: (len(sequence.tokens), chain[1:]) for sequence, chain in chains.items()}
        return {sequence: chain[1:] for sequence, chain in chains.items()}

    def release(self, sequence: Sequence) -> None:
        self._last_drafts.pop(sequence, None)

    def forget(self, what: Forget) -> None:
        """It keeps no tokens."""

    def _by_depth(self) -> Iterator[float]:
        chance = _PRIOR_CHANCE
        for hits, trials in zip(self._hits, self._trials, strict=True):
            # A depth that has not been tried is expected to do as well as the one before.
            yield (chance := (hits + _PRIOR_WEIGHT * chance) / (trials + _PRIOR_WEIGHT))
