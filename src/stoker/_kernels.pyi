"""The C++ kernels. A device and its programs are not thread-safe. Bad arguments raise ValueError."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

STRIP_ROWS: int
BLOCK_TOKENS: int  # per KV block
MAX_DRAFT_TOKENS: int  # per step, for a sequence with a recurrent state slot
MAX_WINDOWED_SPAN: int  # the most tokens that such a sequence can have in one step

_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]
# "gelu" is the tanh approximation.
Activation: TypeAlias = Literal["identity", "silu", "gelu", "sigmoid", "tanh", "erf_gelu", "relu"]

def supported_isas() -> list[str]:
    """Returns the instruction sets that this processor supports, fastest first."""

class Device:
    def __init__(self, isa: str, threads: int) -> None: ...
    def encode(self, weights: _Floats, importance: _Floats, format: str, packed: _Bytes) -> None:
        """Quantizes whole strips of rows into `packed`, weighting each column's error by its importance."""

class Weights:
    def __init__(self, packed: _Bytes, format: str, rows: int, columns: int, bias: _Floats | None = None) -> None: ...

class Program:
    """A compute graph. Operations take and return the numbers of buffers, which have one row per token."""

    def __init__(self, device: Device) -> None: ...
    def embed(self, table: Weights, /) -> int: ...
    def zeros(self, width: int, /) -> int: ...
    def input_embeds(self, x: int, /) -> int:
        """Overwrites rows of `x` with the run's `input_embeds`."""
    def rope_table(self, frequencies: _Floats, magnitude: float, /) -> int: ...
    def rms_norm(self, x: int, weight: _Floats, epsilon: float, /) -> int:
        """Normalizes each group of len(weight) columns separately."""
    def layer_norm(self, x: int, weight: _Floats, bias: _Floats, epsilon: float, /) -> int: ...
    def pointwise(
        self,
        x: int,
        pre_scale: float = 1,
        activation: Activation = "identity",
        post_scale: float = 1,
        times: int | None = None,
        plus: int | None = None,
    ) -> int:
        """Computes activation(pre_scale * x) * post_scale * times + plus. An `x` of one column is broadcast."""
    def concat(self, parts: Sequence[tuple[int, int, int]], /) -> int:
        """Concatenates column ranges, each given as (buffer, first column, count)."""
    def linear(self, x: int, matrices: Sequence[Weights], activation: Activation = "identity") -> list[int]: ...
    def gated(self, x: int, gate: Weights, up: Weights, activation: Activation, /) -> int: ...
    def add_linear(self, residual: int, x: int, weights: Weights, /) -> int:
        """Adds the product to `residual` in place."""
    def moe(
        self,
        x: int,
        scores: int,
        experts: Sequence[tuple[Weights, Weights, Weights]],
        scales: _Floats,
        top_k: int,
        normalize: bool,
        activation: Activation,
    ) -> int:
        """Sums the top-k experts, each (gate, up, down), weighted by softmax(scores) * scales."""
    def gather_rows(self, x: int, /) -> int:
        """Keeps only the run's `selected` rows."""
    def kv_cache(self, heads: int, head_size: int, bits: int, window: int = 0) -> int: ...
    def attend(
        self,
        cache: int,
        q: int | None,
        k: int | None,
        v: int | None,
        rope: int | None,
        scale: float,
        first_position: int = 0,
    ) -> int:
        """Applies RoPE to `q` and `k` in place. Without `q` it only writes the cache; without `k` it only reads it."""
    def delta_net(
        self,
        mixed_qkv: int,
        decays: int,
        beta: int,
        key_size: int,
        value_size: int,
        convolution: _Floats,
        decay_rates: _Floats,
        decay_biases: _Floats,
        key_head_of: Sequence[int],
    ) -> int:
        """Runs Gated DeltaNet. It first applies `convolution`, flattened from [tap][channel], to `mixed_qkv`.

        A head's state decays by exp(rate * softplus(decay + bias)), and its update is scaled by sigmoid(beta).
        """
    def row_log(self, width: int, /) -> int:
        """Allocates a log in the slot, where `log_rows` keeps the rows of the last few positions."""
    def previous_rows(self, log: int, x: int | None) -> int:
        """Gives each token the previous token's row: from `x` if that is in this step, otherwise from the log."""
    def log_rows(self, log: int, x: int, /) -> None: ...
    def begin_section(self) -> None:
        """Starts a section, which is run separately. Sections share caches and logs."""
    @property
    def block_bytes(self) -> int: ...
    @property
    def slot_bytes(self) -> int:
        """The size of a sequence's recurrent state slot, which must start as zeros."""
    def retain(self, x: int, /) -> None:
        """Keeps `x` readable until its section runs again. Retaining a new buffer invalidates all views."""
    def retained(self, x: int, /) -> _Floats: ...
    def run(
        self,
        result: int,
        tokens: Sequence[int],
        sequences: Sequence[tuple[int, int, NDArray[np.int32], _Bytes | None, int, int]],
        selected: Sequence[int],
        pool: _Bytes,
        input_embeds: Sequence[tuple[int, _Floats, bool]] = (),
    ) -> _Floats:
        """Runs the section that computes `result`, retains it, and returns a view that is valid until the next run.

        A sequence is (token count, first position, block table, slot, committed_len, commit_to). The slot's recurrent
        states cover `committed_len` tokens before the run, and `commit_to` tokens after it.
        Input embeddings are (first row, rows, bidirectional attention), sorted, and each within one sequence.
        """
