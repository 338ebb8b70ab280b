"""Chooses among the drafts that several drafters offer for one sequence."""

from stoker.engine.speculation.drafter import Draft, Drafter
from stoker.engine.speculation.sizing import DraftSizer

# If the best draft's first token is less likely than this, the other drafter is asked too, unless it would first have
# to compute more than this many of the sequence's tokens.
_CONFIDENT_PROB = 0.8
_MAX_UNCOMPUTED = 32


class Candidates:
    """One sequence's drafts in one step. Only the best is verified."""

    def __init__(self, drafts: dict[Drafter, Draft], sizer: DraftSizer) -> None:
        self.drafts = drafts
        self._sizer = sizer

    def best(self) -> Draft:
        first, *others = self.drafts.values()
        return max(first, *others, key=self._sizer.speedup) if others else first

    def to_extend(self) -> Draft:
        """Returns the best draft, unless that is unsure and another drafter has yet to give its first token."""
        best = self.best()
        if best.probs and best.probs[0] >= _CONFIDENT_PROB:
            return best
        not_started = (draft for draft in self.drafts.values() if draft.tokens_left and not draft.tokens)
        return next((draft for draft in not_started if draft.uncomputed <= _MAX_UNCOMPUTED), best)

    def keep_agreeing(self, tokens: list[int]) -> None:
        """Drops the drafts that do not begin with these tokens."""
        self.drafts = {
            drafter: draft for drafter, draft in self.drafts.items() if draft.tokens[: len(tokens)] == tokens
        }

    def stop_growth(self) -> None:
        for draft in self.drafts.values():
            draft.tokens_left = 0
