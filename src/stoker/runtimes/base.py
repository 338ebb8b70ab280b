"""The interface between the engine and a runtime.

A runtime owns the weights and the KV memory, and computes and samples logits. The engine schedules. For each sequence,
it gets a state from `new_state` or `share`, calls `reserve`, `step` and `sample` until the end, and then calls `free`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.models.formats.lora import Lora
from stoker.models.speech import Speech
from stoker.runtimes.sampling import Sample, SampleRequest

# An opaque handle to the KV cache and recurrent state of one sequence's computed tokens.
State = Any
# An opaque handle to a LoRA adapter's weights, which are freed with it.
AdapterWeights = Any


class UnsupportedError(ModelError):
    """The runtime cannot run this model with any options, so the loader may try another runtime."""


@dataclass(frozen=True, kw_only=True)
class Vision:
    """The input and output size of a `VisionEncoder`. An image is encoded as one or more tiles."""

    tile_shape: tuple[int, ...]  # channels, height, width
    tile_tokens: int
    bidirectional: bool  # a tile's tokens use bidirectional attention, so a span must not end inside a tile
    # If set, a tile is any rectangle of tokens. `tile_shape` is then that of one token, and `tile_tokens` is the most.
    any_size: bool = False
    mrope: bool = False  # the text model has multimodal RoPE, so a span at or after an image needs `positions`

    def tokens_of(self, shape: tuple[int, ...]) -> int:
        """Returns 0 if the encoder does not take a tile of this shape."""
        if not self.any_size or len(shape) != len(self.tile_shape):
            return self.tile_tokens if shape == self.tile_shape else 0
        channels, height, width = self.tile_shape
        rows, columns = shape[1] // height, shape[2] // width
        fits = shape == (channels, rows * height, columns * width) and rows * columns <= self.tile_tokens
        return rows * columns if fits else 0


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    vocab_size: int
    context: int
    memory: int  # bytes for all states together
    block_tokens: int  # the prefix cache's block size; the disk cache works only if it is `BLOCK_TOKENS`
    can_truncate: bool  # False with recurrent or sliding-window layers, which resume only from a snapshot
    step_tokens: int = 256  # the most tokens in a step; more would be no faster
    logits_bytes: int = 24 << 20  # the most in a step; scoring a prompt or verifying a draft needs a row for each token
    max_span_tokens: int = 1 << 30
    max_draft_tokens: int = 32  # the most uncommitted draft tokens that a state can hold
    max_sequences: int = 1 << 30  # running at once
    has_mtp: bool = False  # the runtime implements `SupportsMTP`
    has_lora: bool = False  # the runtime implements `SupportsLora`
    hidden_size: int = 0  # if not 0, the runtime takes `input_embeds` and implements `SupportsHiddenStates`
    vision: Vision | None = None  # if set, the runtime implements `VisionEncoder`
    speech: Speech | None = None  # if set, the runtime implements `AudioEncoder`, and every sequence begins with audio
    fingerprint: str = ""  # 32 characters, equal only if exported states have equal bits; empty if it cannot export
    runtime: str = ""
    device: str = "cpu"
    exact: bool = False  # batch-invariant: a token's logits depend only on its own sequence's tokens


class InputEmbeds(NamedTuple):
    """Input embeddings that replace those of consecutive tokens, such as an image's placeholders."""

    first: int  # the first token's index in the span
    rows: NDArray[np.float32]
    bidirectional: bool = False  # each of these tokens also attends to the later ones


class Span(NamedTuple):
    """One sequence's part of a step: the tokens to append to its state."""

    state: State
    tokens: list[int]
    logit_rows: int  # how many of the last tokens need logits
    num_draft_tokens: int = 0  # how many of the last tokens may be truncated later, even without `can_truncate`
    input_embeds: Sequence[InputEmbeds] = ()
    # Multimodal RoPE's time, row and column for each token. By default, all three are the token's index.
    positions: NDArray[np.int32] | None = None
    adapter: AdapterWeights = None  # All of a state's tokens must have the same one.


class Runtime(Protocol):
    capabilities: Capabilities

    def new_state(self) -> State: ...

    def resumable_length(self, state: State, limit: int) -> int:
        """Returns the greatest length up to `limit` from which the state can continue after truncation."""

    def share(self, state: State, length: int, *, snapshot: bool = True) -> State:
        """Returns a copy-on-write state of the first `length` tokens. It takes no memory until either state grows.

        With `snapshot=False`, `length` may be any whole number of blocks, but recurrent and sliding-window layers are
        left out. Such a state can be exported, but not resumed.
        """

    def truncate(self, state: State, length: int) -> None: ...

    def free(self, state: State) -> None: ...

    def reserve(self, state: State, length: int) -> bool:
        """Reserves memory for the state to grow to `length` tokens. Returns False and changes nothing if it cannot."""

    def cost(self, tokens: int) -> int:
        """Returns the bytes of an unshared state of that many tokens. `cost(0)` is the size of a snapshot."""

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Runs one forward pass in reserved memory. Returns the spans' logits in order, valid until the next step.

        They may stay on a device. They then offer only `len`, `shape`, indexing, `copy` and `np.asarray`.
        """

    def sample(self, requests: Sequence[SampleRequest], /) -> list[Sample]:
        """Draws tokens from rows of the last logits, and computes their logprobs.

        The engine only slices logits and passes them on to here, so they can stay on a device. The one exception is
        a logit processor, which gets a copy on the host, and whose result comes here in the place of its row.
        """

    def export_state(self, state: State, start: int) -> bytes:
        """Serializes the state from token `start` on. `start` is a whole number of blocks."""

    def import_state(self, state: State, length: int, data: bytes | memoryview) -> None:
        """Extends a state to `length` tokens, in reserved memory, from an export that starts at the state's end.

        ValueError says that `data` is malformed, and that the state is unchanged.
        """


class SupportsMTP(Protocol):
    """A runtime whose model has a multi-token prediction (MTP) head."""

    def can_predict(self, state: State) -> bool:
        """A head may need the step that computed the state's last token, which a state from a cache has not had."""

    def predict(self, states: Sequence[State], tokens: list[int], ahead: int) -> NDArray[np.float32]:
        """Returns the MTP head's logits after each token, which lies `ahead` positions past the end of its state.

        The caller counts `ahead` up from 0, within reserved memory. The states do not change.
        """


class SupportsLora(Protocol):
    def load_adapter(self, lora: Lora) -> AdapterWeights:
        """ModelError says that it does not fit the model."""


class SupportsHiddenStates(Protocol):
    def hidden_states(self) -> NDArray[np.float32]:
        """Returns the output head's input for each row of the last step's logits, valid until the next step."""


class VisionEncoder(Protocol):
    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the input embeddings for a tile of normalized pixels. The caller owns the array."""


class EncoderPass(Protocol):
    """The audio encoder's work on one window, which is spread over several steps."""

    tokens_left: int  # The unit of its budget is a token: the work of taking one row through all layers.
    output: NDArray[np.float32]  # Once no token is left, these are the input embeddings of the audio positions.

    def advance(self, tokens: int) -> None: ...


class AudioEncoder(Protocol):
    def start_encoder(self, samples: NDArray[np.float32]) -> EncoderPass: ...


class PoolInput(NamedTuple):
    tokens: list[int]
    second_segment: int = 0  # where the second text of a pair begins; 0 if there is none


class Pooler(Protocol):
    """An embedding or reranking model. It keeps no state, so it is not a `Runtime`."""

    capabilities: Capabilities
    task: Literal["embed", "rerank"]

    def pool(self, inputs: Sequence[PoolInput]) -> NDArray[np.float32]:
        """Returns one row per input: its pooled embedding, normalized if the model says so, or a reranker's logit."""
