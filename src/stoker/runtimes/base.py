"""The interface between the engine and a runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# What a runtime keeps for a run of tokens: pages, a slot, tensors or snapshots. The engine never looks inside.
State = Any


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    vocab_size: int
    context: int
    memory: int  # bytes for all states together
    block_tokens: int  # the prefix cache keeps a state at multiples of this
    rewinds: bool  # False if some layer is recurrent or windowed, so that a state resumes only at certain lengths
    longest_span: int = 1 << 30
    longest_draft: int = 32  # tentative tokens in a row. They become final when one that is not tentative follows.
    predicts: bool = False  # it is also a `Predictor`
    fingerprint: str = ""  # 32 characters that differ wherever the bits of an exported state could


class Span(NamedTuple):
    """One sequence's share of a step: the tokens that follow its state."""

    state: State
    tokens: list[int]
    logit_rows: int  # how many of the last tokens need logits
    tentative: int = 0  # how many of the last tokens can be truncated, even if the runtime cannot rewind


class Runtime(Protocol):
    capabilities: Capabilities

    def new_state(self) -> State: ...

    def resumable(self, state: State, limit: int) -> int:
        """The longest length up to `limit` to which the state can be truncated, and from which it can go on."""

    def share(self, state: State, length: int, *, snapshot: bool = True) -> State:
        """An independent state for the first `length` tokens. It costs nothing until one of the two is reserved for.

        Without `snapshot`, any whole number of blocks can be shared, but layers that cannot rewind are left out. Such
        a state can be exported, but is not resumable.
        """

    def truncate(self, state: State, length: int) -> None: ...

    def free(self, state: State) -> None: ...

    def reserve(self, state: State, length: int) -> bool:
        """Make room for the state to grow to `length` tokens. If memory is short, change nothing and say False."""

    def cost(self, tokens: int) -> int:
        """The bytes that so many tokens take when they share nothing. That of no tokens is the size of a snapshot."""

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Advance each state, within its reserved room. The spans' logit rows are valid until the next step."""

    def export_state(self, state: State, start: int) -> bytes:
        """What the state holds beyond its first `start` tokens, which are whole blocks."""

    def import_state(self, state: State, length: int, data: bytes | memoryview) -> None:
        """Grow a state of those first tokens to `length`, within its reserved room, from an export."""


class Predictor(Protocol):
    """A runtime whose model has a multi-token-prediction head."""

    def predict(self, states: Sequence[State], tokens: list[int], ahead: int) -> NDArray[np.float32]:
        """The head's logits after each token, which lies `ahead` positions beyond its state's end.

        Calls go from 0 ahead upwards, within reserved room, and leave the states as they were.
        """
