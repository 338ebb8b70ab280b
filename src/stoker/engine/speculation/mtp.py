"""Drafting with the model's own multi-token prediction (MTP) head."""

from collections.abc import Iterator
from typing import cast

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.drafter import extend_drafts
from stoker.protocol.engine import Forget
from stoker.runtimes.base import Runtime, SupportsMTP

_MAX_DEPTH = 8
_PRIOR_PROB = 0.6
_PRIOR_WEIGHT = 3
_DECAY = 0.98


class MTPDrafter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._hits = [0.0] * _MAX_DEPTH
        self._trials = [0.0] * _MAX_DEPTH
        self._last_drafts: dict[Sequence, tuple[int, list[int]]] = {}  # each with its position

    def acceptance_probs(self, sequence: Sequence) -> Iterator[float]:
        start, draft = self._last_drafts.pop(sequence, (0, []))
        # Old outcomes decay even without new ones, so drafting is tried again after it has stopped.
        self._hits = [count * _DECAY for count in self._hits]
        self._trials = [count * _DECAY for count in self._trials]
        for depth, (drafted, token) in enumerate(zip(draft, sequence.tokens[start : start + _MAX_DEPTH], strict=False)):
            self._trials[depth] += 1
            if drafted != token:
                break
            self._hits[depth] += 1
        return self._by_depth()

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # The first draft token needs no memory beyond what the step has reserved.
        counts = {s: n if self._runtime.reserve(s.state, len(s.tokens) + n - 1) else 1 for s, n in counts.items()}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        for ahead in range(max(counts.values(), default=0)):
            active = {sequence: drafts[sequence] for sequence, count in counts.items() if count > ahead}
            tokens = [(draft or sequence.tokens)[-1] for sequence, draft in active.items()]
            logits = cast(SupportsMTP, self._runtime).predict([sequence.state for sequence in active], tokens, ahead)
            extend_drafts(self._runtime, logits, active)
        self._last_drafts |= {sequence: (len(sequence.tokens), draft) for sequence, draft in drafts.items()}
        return drafts

    def release(self, sequence: Sequence) -> None:
        self._last_drafts.pop(sequence, None)

    def forget(self, what: Forget) -> None:
        """This drafter caches no tokens."""

    def _by_depth(self) -> Iterator[float]:
        prob = _PRIOR_PROB
        for hits, trials in zip(self._hits, self._trials, strict=True):
            # A depth that has not been tried is expected to do as well as the one before.
            prob = (hits + _PRIOR_WEIGHT * prob) / (trials + _PRIOR_WEIGHT)
            yield prob
