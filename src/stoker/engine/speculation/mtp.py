"""Drafting with the model's multi-token prediction (MTP) head."""

from typing import cast

from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.draft_sampler import DraftSampler
from stoker.engine.speculation.drafter import Draft
from stoker.protocol.engine import Forget
from stoker.runtimes.base import Runtime, SupportsMTP

_MAX_DEPTH = 8


class MTPDrafter:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sampler = DraftSampler(runtime)

    def start(self, sequence: Sequence, limit: int) -> Draft:
        can_predict = cast(SupportsMTP, self._runtime).can_predict(sequence.state)
        return self._sampler.start(sequence, min(limit, _MAX_DEPTH) if can_predict else 0)

    def extend(self, drafts: dict[Sequence, Draft]) -> None:
        ahead = len(next(iter(drafts.values())).tokens)
        drafts = {s: draft for s, draft in drafts.items() if self._runtime.reserve(s.state, len(s.tokens) + ahead)}
        if drafts:
            tokens = [(draft.tokens or sequence.tokens)[-1] for sequence, draft in drafts.items()]
            logits = cast(SupportsMTP, self._runtime).predict([sequence.state for sequence in drafts], tokens, ahead)
            self._sampler.extend(drafts, logits)

    def release(self, sequence: Sequence) -> None:
        self._sampler.release(sequence)

    def forget(self, what: Forget) -> None:
        """This drafter caches no tokens."""
