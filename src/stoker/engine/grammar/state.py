"""Which tokens may come next in one reply."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stoker.engine.grammar.budget import ReasoningBudget

if TYPE_CHECKING:  # most engines never need llguidance
    from llguidance import LLMatcher

    from stoker.engine.grammar.vocabulary import Vocabulary


class GrammarError(Exception):
    """The grammar cannot go on, usually because it is too complex."""


class GrammarState:
    """Its state follows from the output alone, so drafts and resumption change nothing."""

    def __init__(
        self, vocabulary: "Vocabulary", matcher: "LLMatcher | None", budget: ReasoningBudget | None, stops: list[str]
    ) -> None:
        """Our own frontend matches its stop strings itself, and sends none."""
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._budget = budget
        self._stops = {stop.encode(): stop for stop in stops}
        self._tail, self._longest_stop = b"", max(map(len, self._stops), default=0)
        self.stop_match: str | None = None  # one that the last token completed

    @property
    def complete(self) -> bool:
        """The grammar is satisfied, and nothing can be added."""
        return self._matcher is not None and self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_] | None:
        """None allows everything."""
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
        if self._stops:
            text = self._tail + self._vocabulary.tokens[token]
            found = ((text.find(stop, max(0, len(self._tail) - len(stop) + 1)), stop) for stop in self._stops)
            ends = [(at + len(stop), self._stops[stop]) for at, stop in found if at >= 0]
            self.stop_match, self._tail = min(ends)[1] if ends else None, text[-self._longest_stop :]
        if self._budget:
            self._budget.accept(token, self._vocabulary.tokens[token])
        if self._matcher:
            self._matcher.consume_token(token)
            self._check()

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return self._closing() or (self._matcher.compute_ff_tokens() if self._matcher else [])

    def valid_part(self, draft: list[int]) -> list[int]:
        return draft[: self._matcher.validate_tokens(draft)] if self._matcher and draft else draft

    def _closing(self) -> list[int]:
        closing = list(self._budget.forced) if self._budget else []
        if self._budget and self.valid_part(closing) != closing:
            self._budget.drop()  # by the grammar, the reasoning is over already
            return []
        return closing

    def _check(self) -> None:
        if self._matcher and self._matcher.is_error():
            raise GrammarError(" ".join(self._matcher.get_error().split()))
