"""Tracks a sequence's grammar, thinking budget and stop strings, token by token."""

import codecs
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stoker.protocol.request import ReasoningMarkers

if TYPE_CHECKING:  # Most engines never need llguidance.
    from llguidance import LLMatcher

    from stoker.engine.grammar.vocabulary import Vocabulary


class ReasoningBudget:
    """Unless the prompt opened the reasoning, the reply must begin with the opening marker. A later one is text."""

    def __init__(self, tokens: int, markers: ReasoningMarkers) -> None:
        self._left = tokens
        self._opening = b"" if markers.opened else markers.open.encode().strip()  # the part that is still expected
        self._started = markers.opened
        self._close = markers.close.encode().strip()
        self._closing = list(markers.closing_ids)
        self._tail = b""
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def forced(self) -> list[int]:
        """The tokens that must come next. There are none in the middle of a UTF-8 character."""
        return self._closing if self._left <= 0 and not self._opening and not self._characters.getstate()[0] else []

    def accept(self, token: int, data: bytes) -> None:
        if self._opening:
            data = data if self._started else data.lstrip()
            self._started |= bool(data)
            if not self._opening.startswith(data[: len(self._opening)]):
                self.drop()
            self._opening = self._opening[len(data) :]
        elif self.forced[:1] == [token]:
            del self._closing[0]
        elif self._closing:
            self._left -= 1
            self._characters.decode(data)
            self._tail = self._tail[-len(self._close) :] + data
            if self._close in self._tail:
                self.drop()

    def drop(self) -> None:
        self._opening = b""
        self._closing = []


class GrammarError(Exception):
    """The matcher has failed, usually because the grammar is too complex."""


class GrammarState:
    """The state depends only on the output tokens, so drafting and resuming cannot change it."""

    def __init__(self, vocabulary: "Vocabulary", matcher: "LLMatcher | None", budget: ReasoningBudget | None) -> None:
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._budget = budget
        self._check()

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
            raise GrammarError(self._matcher.get_error())
