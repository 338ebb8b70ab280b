"""Chooses among the drafts that several drafters offer for one sequence."""

from stoker.engine.speculation.drafter import Draft, Drafter
from stoker.engine.speculation.sizing import DraftSizer

_SURE = 0.8  # A draft whose first token is less likely is worth checking with a forward pass.
_MAX_LAG = 32  # A check is not worth catching up on more tokens.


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
        if best.probs and best.probs[0] >= _SURE:
            return best
        unasked = (draft for draft in self.drafts.values() if draft.room and not draft.tokens)
        return next((draft for draft in unasked if draft.lag <= _MAX_LAG), best)

    def keep_agreeing(self, tokens: list[int]) -> None:
        """Drops the drafts that do not begin with these tokens."""
        self.drafts = {
            drafter: draft for drafter, draft in self.drafts.items() if draft.tokens[: len(tokens)] == tokens
        }

    def close(self) -> None:
        """Ends the growth of every draft."""
        for draft in self.drafts.values():
            draft.room = 0
