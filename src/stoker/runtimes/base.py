"""The interface between the engine and a runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# What a runtime keeps for a run of tokens: pages, a slot, tensors or snapshots. The engine never looks inside.
State = Any


@dataclass(frozen=True, kw_only=True)
class Vision:
    """What a `VisionEncoder` takes and gives. A picture comes as one or more tiles."""

    tile_shape: tuple[int, ...]  # channels, height, width
    tile_tokens: int
    bidirectional: bool  # a tile's tokens attend to each other in both directions, so a span never ends inside one


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    vocab_size: int
    context: int
    memory: int  # bytes for all states together
    block_tokens: int  # the prefix cache keeps a state at multiples of this. The disk tier needs `BLOCK_TOKENS`.
    can_truncate: bool  # False if some layer is recurrent or windowed, so that a state resumes only at certain lengths
    max_span_tokens: int = 1 << 30
    max_draft_tokens: int = 32  # tentative tokens in a row. They become final when one that is not tentative follows.
    max_sequences: int = 1 << 30  # that can run at once
    has_mtp: bool = False  # it is also a `SupportsMTP`
    hidden_size: int = 0  # if not 0, spans can have `input_embeds`, and it is also a `SupportsHiddenStates`
    vision: Vision | None = None  # it is also a `VisionEncoder`
    fingerprint: str = ""  # 32 characters that differ wherever the bits of an export could. Empty if it has none.
    runtime: str = ""
    device: str = "cpu"
    exact: bool = False  # a row's bits depend on its sequence's tokens alone


class InputEmbeds(NamedTuple):
    """Rows that enter the first layer in place of some tokens' own embeddings."""

    first: int  # within the span
    rows: NDArray[np.float32]
    bidirectional: bool = False  # they also attend to those of them that follow


class Span(NamedTuple):
    """One sequence's share of a step: the tokens that follow its state."""

    state: State
    tokens: list[int]
    logit_rows: int  # how many of the last tokens need logits
    num_draft_tokens: int = 0  # how many of the last tokens can be truncated, even if the runtime cannot rewind
    input_embeds: Sequence[InputEmbeds] = ()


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


class SupportsMTP(Protocol):
    """A runtime whose model has a multi-token-prediction head."""

    def predict(self, states: Sequence[State], tokens: list[int], ahead: int) -> NDArray[np.float32]:
        """The head's logits after each token, which lies `ahead` positions beyond its state's end.

        Calls go from 0 ahead upwards, within reserved room, and leave the states as they were.
        """


class SupportsHiddenStates(Protocol):
    def hidden_states(self) -> NDArray[np.float32]:
        """What the output head read in the last step, row for row with its logits. Valid until the next step."""


class VisionEncoder(Protocol):
    """A runtime whose model has a vision tower."""

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        """The rows to insert for a tile of normalized pixels. They are the caller's to keep."""


class PoolInput(NamedTuple):
    tokens: list[int]
    second_segment: int = 0  # where the second text of a pair begins; 0 if there is none


class Pooler(Protocol):
    """A model that turns a whole input into one vector. It keeps no state, and is no `Runtime`."""

    capabilities: Capabilities
    task: Literal["embed", "rerank"]

    def pool(self, inputs: Sequence[PoolInput]) -> NDArray[np.float32]:
        """A row for each: an embedding as the checkpoint pools and normalizes it, or a cross-encoder's one logit."""
