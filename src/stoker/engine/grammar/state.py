"""Tracks which tokens a sequence's grammar and thinking budget allow next."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stoker.engine.grammar.budget import ReasoningBudget

if TYPE_CHECKING:  # Most engines never need llguidance.
    from llguidance import LLMatcher

    from stoker.engine.grammar.vocabulary import Vocabulary


class GrammarError(Exception):
    """The matcher has failed, usually because the grammar is too complex."""


class GrammarState:
    """The state depends only on the output tokens, so drafting and resuming cannot change it."""

    def __init__(self, vocabulary: "Vocabulary", matcher: "LLMatcher | None", budget: ReasoningBudget | None) -> None:
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._budget = budget

    @property
    def complete(self) -> bool:
        """True if the grammar is satisfied and allows no further token."""
        return self._matcher is not None and self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_] | None:
        """Returns a mask over the vocabulary, or None if every token is allowed."""
        if closing := self._closing():
            return np.asarray(np.arange(self._vocabulary.size) == closing[0])
        if self._matcher is None:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(np.bool_)
        if not mask.any():
            raise GrammarError("no token of this model can continue it")
        return mask

    def accept(self, token: int) -> None:
        if self._budget:
            self._budget.accept(token, self._vocabulary.tokens[token])
        if self._matcher:
            self._matcher.consume_token(token)
            self._check()

    def forced(self) -> list[int]:
        """Returns the next tokens for which there is no choice."""
        return self._closing() or (self._matcher.compute_ff_tokens() if self._matcher else [])

    def valid_prefix(self, draft: list[int]) -> list[int]:
        return draft[: self._matcher.validate_tokens(draft)] if self._matcher and draft else draft

    def _closing(self) -> list[int]:
        closing = list(self._budget.forced) if self._budget else []
        if self._budget and self.valid_prefix(closing) != closing:
            self._budget.drop()  # According to the grammar, the reasoning has already ended.
            return []
        return closing

    def _check(self) -> None:
        if self._matcher and self._matcher.is_error():
            raise GrammarError(" ".join(self._matcher.get_error().split()))
