"""Drafting with a smaller model of the same vocabulary."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from stoker.engine.kv_cache.prefix_cache import CacheHandle, PrefixCache
from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.drafter import extend_drafts
from stoker.protocol.engine import Forget
from stoker.runtimes.base import Runtime, Span, State

_CATCH_UP_TOKENS = 256  # This limit per step keeps a long prompt from stalling other sequences.
_PRIOR_PROB = 0.6
_PRIOR_WEIGHT = 3
_DECAY = 0.95


@dataclass
class _DraftState:
    """The draft model's state for one sequence. It holds the first `verified` tokens, and then the last draft."""

    cache_handle: CacheHandle
    state: State
    verified: int
    last_draft: list[int]
    hits: float = 0
    trials: float = 0


class ModelDrafter:
    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self._runtime = runtime
        self._vocab_size = vocab_size
        self._cache = PrefixCache(runtime)
        self._states: dict[Sequence, _DraftState] = {}

    def acceptance_probs(self, sequence: Sequence) -> Iterator[float]:
        own = self._update_state(sequence)
        prob = (own.hits + _PRIOR_WEIGHT * _PRIOR_PROB) / (own.trials + _PRIOR_WEIGHT)
        capabilities = self._runtime.capabilities
        return itertools.repeat(prob, min(capabilities.max_draft_tokens, capabilities.context - len(sequence.tokens)))

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        spans = {}
        budget = _CATCH_UP_TOKENS
        for sequence, count in counts.items():
            own = self._states[sequence]
            known = len(sequence.tokens)
            tokens = sequence.tokens[own.verified : own.verified + budget]
            if tokens and self._cache.reserve(own.state, known + count):
                budget -= len(tokens)
                own.verified += len(tokens)
                spans[sequence] = self._span(own, tokens, own.verified == known)
        while spans:
            logits = self._runtime.step(list(spans.values()))
            drafts = {
                sequence: self._states[sequence].last_draft for sequence, span in spans.items() if span.logit_rows
            }
            extend_drafts(self._runtime, logits[:, : self._vocab_size], drafts)
            spans = {
                sequence: self._span(self._states[sequence], draft[-1:], True)._replace(num_draft_tokens=1)
                for sequence, draft in drafts.items()
                if len(draft) < counts[sequence]
            }
        return {sequence: self._states[sequence].last_draft for sequence in counts}

    def release(self, sequence: Sequence) -> None:
        if own := self._states.pop(sequence, None):
            self._cache.release(own.cache_handle)
            self._runtime.free(own.state)

    def forget(self, what: Forget) -> None:
        self._cache.forget(Forget(what.token_ids, what.keep, what.cache_salt))  # Its keys include no media.

    def _update_state(self, sequence: Sequence) -> _DraftState:
        """Truncates the state to the last draft's accepted tokens, and updates the acceptance rate."""
        tokens = sequence.tokens
        if (own := self._states.get(sequence)) is None:
            cache_handle = CacheHandle(tokens, sequence.request.cache_salt)
            state, length = self._cache.acquire(cache_handle, len(tokens) - 1)
            own = self._states[sequence] = _DraftState(cache_handle, state, length, [])
        draft = own.last_draft
        outcomes = tokens[own.verified : own.verified + len(draft)]
        hits = next((i for i, token in enumerate(outcomes) if token != draft[i]), len(outcomes))
        # Old outcomes decay even without new ones, so drafting is tried again after it has stopped.
        own.hits = own.hits * _DECAY + hits
        own.trials = own.trials * _DECAY + min(hits + 1, len(outcomes))
        own.verified = self._runtime.resumable_length(own.state, min(own.verified + hits, len(tokens) - 1))
        own.last_draft = []
        self._runtime.truncate(own.state, own.verified)
        self._cache.publish(own.cache_handle, own.state, own.verified)
        return own

    def _span(self, own: _DraftState, tokens: list[int], wants_logits: bool) -> Span:
        # Vocabularies may be padded to different sizes.
        last = self._runtime.capabilities.vocab_size - 1
        return Span(own.state, [min(token, last) for token in tokens], int(wants_logits))
