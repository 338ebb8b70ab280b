"""Drafting with a smaller model of the same vocabulary."""

from dataclasses import dataclass

from stoker.engine.kv_cache.prefix_cache import CacheHandle, PrefixCache
from stoker.engine.scheduling.sequence import Sequence
from stoker.engine.speculation.draft_sampler import DraftSampler
from stoker.engine.speculation.drafter import Draft
from stoker.protocol.engine import Forget
from stoker.runtimes.base import Runtime, Span, State

_CATCH_UP_TOKENS = 256  # This limit per step keeps a long prompt from stalling other sequences.


@dataclass
class _DraftState:
    """The draft model's state for one sequence. It holds the first `verified` tokens, and then the `drafted` ones."""

    cache_handle: CacheHandle
    state: State
    verified: int
    drafted: list[int]


class ModelDrafter:
    """It computes a sequence's tokens only when it is asked to draft, so it costs nothing while it is not used."""

    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self._runtime = runtime
        self._vocab_size = vocab_size
        self._cache = PrefixCache(runtime)
        self._sampler = DraftSampler(runtime)
        self._states: dict[Sequence, _DraftState] = {}

    def start(self, sequence: Sequence, limit: int) -> Draft:
        own = self._update_state(sequence)
        capabilities = self._runtime.capabilities
        limit = min(limit, capabilities.max_draft_tokens, capabilities.context - len(sequence.tokens))
        draft = self._sampler.start(sequence, limit)
        draft.uncomputed = len(sequence.tokens) - own.verified
        return draft

    def extend(self, drafts: dict[Sequence, Draft]) -> None:
        spans = {}
        budget = _CATCH_UP_TOKENS
        for sequence, draft in drafts.items():
            if span := self._next_span(sequence, draft) if draft.tokens else self._first_span(sequence, budget):
                spans[sequence] = span
                budget -= len(span.tokens)
        if spans:
            logits = self._runtime.step(list(spans.values()))
            caught_up = {sequence: drafts[sequence] for sequence, span in spans.items() if span.logit_rows}
            self._sampler.extend(caught_up, logits[:, : self._vocab_size])

    def release(self, sequence: Sequence) -> None:
        self._sampler.release(sequence)
        if own := self._states.pop(sequence, None):
            self._cache.release(own.cache_handle)
            self._runtime.free(own.state)

    def forget(self, what: Forget) -> None:
        self._cache.forget(Forget(what.token_ids, what.keep, what.cache_salt))  # Its keys include no media.

    def _first_span(self, sequence: Sequence, budget: int) -> Span | None:
        """Returns up to `budget` of the tokens that the state lacks. The last of all gives the first draft token."""
        own = self._states[sequence]
        known = len(sequence.tokens)
        tokens = sequence.tokens[own.verified : own.verified + budget]
        if not tokens or not self._cache.reserve(own.state, known):
            return None
        own.verified += len(tokens)
        # Vocabularies may be padded to different sizes.
        last = self._runtime.capabilities.vocab_size - 1
        return Span(own.state, [min(token, last) for token in tokens], int(own.verified == known))

    def _next_span(self, sequence: Sequence, draft: Draft) -> Span | None:
        own = self._states[sequence]
        if not self._cache.reserve(own.state, own.verified + len(draft.tokens)):
            return None
        own.drafted.append(draft.tokens[-1])
        return Span(own.state, draft.tokens[-1:], 1, num_draft_tokens=1)

    def _update_state(self, sequence: Sequence) -> _DraftState:
        """Truncates the state to the last draft's accepted tokens."""
        tokens = sequence.tokens
        if (own := self._states.get(sequence)) is None:
            cache_handle = CacheHandle(tokens, sequence.request.prefix_salt)
            state, length = self._cache.acquire(cache_handle, len(tokens) - 1)
            own = self._states[sequence] = _DraftState(cache_handle, state, length, [])
        outcomes = tokens[own.verified : own.verified + len(own.drafted)]
        accepted = next((i for i, token in enumerate(outcomes) if token != own.drafted[i]), len(outcomes))
        own.verified = self._runtime.resumable_length(own.state, min(own.verified + accepted, len(tokens) - 1))
        own.drafted = []
        self._runtime.truncate(own.state, own.verified)
        self._cache.publish(own.cache_handle, own.state, own.verified)
        return own
