"""The interface of a drafter, and the draft that it makes."""

from dataclasses import dataclass, field
from typing import Protocol

from stoker.engine.scheduling.sequence import Sequence
from stoker.protocol.engine import Forget

MAX_SALTS = 8  # A drafter keeps what it has learned apart for each cache salt, and for this many of them.


@dataclass(slots=True)
class Draft:
    """Each probability is that of a token's acceptance, given that the earlier tokens are accepted."""

    tokens: list[int] = field(default_factory=list)
    probs: list[float] = field(default_factory=list)
    tokens_left: int = 0  # how many more tokens `Drafter.extend` may add
    next_prob: float = 0  # the next token's expected probability
    uncomputed: int = 0  # how many of the sequence's tokens the drafter must compute first


class Drafter(Protocol):
    def start(self, sequence: Sequence, limit: int) -> Draft:
        """Returns this step's draft, with the tokens that need no forward pass. It may grow to `limit` tokens."""

    def extend(self, drafts: dict[Sequence, Draft]) -> None:
        """Adds a token to each draft where possible, in one forward pass. All drafts have the same length."""

    def release(self, sequence: Sequence) -> None: ...
    def forget(self, what: Forget) -> None: ...
