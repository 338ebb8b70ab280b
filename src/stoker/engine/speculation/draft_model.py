"""Drafting with a smaller model of the same vocabulary."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stoker.engine.kv_cache.prefix_cache import CacheHandle, PrefixCache
from stoker.engine.sampling.logprobs import Logits
from stoker.engine.scheduling.sequence import Sequence
from stoker.runtimes.base import Runtime, Span, State
from stoker.wire.control import Forget

_CATCH_UP_TOKENS = 256  # per step, so that a long prompt never stalls the streams
_PRIOR_CHANCE, _PRIOR_WEIGHT, _DECAY = 0.6, 3, 0.95


@dataclass
class _Shadow:
    """The smaller model's state for one sequence: `agreed` of its tokens, and then those of the last draft."""

    branch: CacheHandle
    state: State
    agreed: int
    last_draft: list[int]
    hits: float = 0
    trials: float = 0


class ModelDrafter:
    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self._runtime = runtime
        self._vocab_size = vocab_size
        self._cache = PrefixCache(runtime)
        self._shadows: dict[Sequence, _Shadow] = {}

    def chances(self, sequence: Sequence) -> Iterator[float]:
        shadow = self._settle(sequence)
        chance = (shadow.hits + _PRIOR_WEIGHT * _PRIOR_CHANCE) / (shadow.trials + _PRIOR_WEIGHT)
        capabilities = self._runtime.capabilities
        return itertools.repeat(chance, min(capabilities.max_draft_tokens, capabilities.context - len(sequence.tokens)))

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        spans, budget = {}, _CATCH_UP_TOKENS
        for sequence, count in counts.items():
            shadow, known = self._shadows[sequence], len(sequence.tokens)
            tokens = sequence.tokens[shadow.agreed : shadow.agreed + budget]
            if tokens and self._cache.reserve(shadow.state, known + count):
                budget -= len(tokens)
                shadow.agreed += len(tokens)
                spans[sequence] = self._span(shadow, tokens, shadow.agreed == known)
        while spans:
            rows = self._runtime.step(list(spans.values()))
            guessing, spans = [sequence for sequence, span in spans.items() if span.logit_rows], {}
            for sequence, logits in zip(guessing, rows, strict=True):
                shadow = self._shadows[sequence]
                shadow.last_draft.append(self._guess(sequence, logits, len(shadow.last_draft)))
                if len(shadow.last_draft) < counts[sequence]:
                    spans[sequence] = self._span(shadow, shadow.last_draft[-1:], True)._replace(num_draft_tokens=1)
        return {sequence: self._shadows[sequence].last_draft for sequence in counts}

    def release(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._cache.release(shadow.branch)
            self._runtime.free(shadow.state)

    def forget(self, what: Forget) -> None:
        self._cache.forget(what.token_ids, what.keep, what.cache_salt)

    def _settle(self, sequence: Sequence) -> _Shadow:
        """Keep what the state has of the last draft's accepted tokens, and learn from the outcome."""
        tokens = sequence.tokens
        if (shadow := self._shadows.get(sequence)) is None:
            branch = CacheHandle(sequence.branch.salt)
            state, length = self._cache.resume(branch, tokens, len(tokens) - 1)
            shadow = self._shadows[sequence] = _Shadow(branch, state, length, [])
        draft, outcomes = shadow.last_draft, tokens[shadow.agreed : shadow.agreed + len(shadow.last_draft)]
        hits = next((i for i, token in enumerate(outcomes) if token != draft[i]), len(outcomes))
        # Old outcomes fade even without new ones, so drafting is tried again after it has stopped.
        shadow.hits = shadow.hits * _DECAY + hits
        shadow.trials = shadow.trials * _DECAY + min(hits + 1, len(outcomes))
        shadow.agreed = self._runtime.resumable(shadow.state, min(shadow.agreed + hits, len(tokens) - 1))
        shadow.last_draft = []
        self._runtime.truncate(shadow.state, shadow.agreed)
        self._cache.publish(shadow.branch, tokens, shadow.state, shadow.agreed)
        return shadow

    def _span(self, shadow: _Shadow, tokens: list[int], wants_logits: bool) -> Span:
        # Vocabularies may be padded to different sizes.
        last = self._runtime.capabilities.vocab_size - 1
        return Span(shadow.state, [min(token, last) for token in tokens], int(wants_logits))

    def _guess(self, sequence: Sequence, logits: Logits, ahead: int) -> int:
        if (missing := self._vocab_size - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        return sequence.guess(logits[: self._vocab_size], ahead)
