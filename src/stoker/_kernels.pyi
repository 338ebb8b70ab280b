"""The C++ kernels. A device, with its programs, serves one thread at a time. Mistakes raise ValueError."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

STRIP_ROWS: int
BLOCK_TOKENS: int
MAX_DRAFT_TOKENS: int  # how many of its last tokens a sequence with a slot can take back
MAX_WINDOWED_SPAN: int  # the most tokens that such a sequence can have in one step

# Plain gelu is the tanh form.
Activation: TypeAlias = Literal["identity", "silu", "gelu", "sigmoid", "tanh", "erf_gelu", "relu"]

def supported_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""

class Device:
    def __init__(self, isa: str, threads: int) -> None: ...
    def encode(
        self, weights: NDArray[np.float32], importance: NDArray[np.float32], format: str, packed: NDArray[np.uint8]
    ) -> None:
        """Quantize whole strips of rows into `packed`, weighing each column's error by its importance."""

class Weights:
    def __init__(
        self, packed: NDArray[np.uint8], format: str, rows: int, columns: int, bias: NDArray[np.float32] | None = None
    ) -> None: ...

class Program:
    """Operations over numbered buffers, each of which has one row per token."""

    def __init__(self, device: Device) -> None: ...
    def embed(self, table: Weights, /) -> int: ...
    def zeros(self, width: int, /) -> int: ...
    def input_embeds(self, x: int, /) -> int:
        """In place: a run's `input_embeds` replace their rows."""
    def rope_table(self, frequencies: NDArray[np.float32], magnitude: float, /) -> int: ...
    def rms_norm(self, x: int, weight: NDArray[np.float32], epsilon: float, /) -> int:
        """With fewer weights than columns, each head of that size is normalized on its own."""
    def layer_norm(self, x: int, weight: NDArray[np.float32], bias: NDArray[np.float32], epsilon: float, /) -> int: ...
    def pointwise(
        self,
        x: int,
        before: float = 1,
        activation: Activation = "identity",
        after: float = 1,
        times: int | None = None,
        plus: int | None = None,
    ) -> int:
        """activation(before * x) * after * times + plus. An `x` of one column serves every column of `times`."""
    def concat(self, parts: Sequence[tuple[int, int, int]], /) -> int:
        """Runs of columns side by side, each as (buffer, first column, count)."""
    def linear(self, x: int, matrices: Sequence[Weights], activation: Activation = "identity") -> list[int]: ...
    def gated(self, x: int, gate: Weights, up: Weights, activation: Activation, /) -> int: ...
    def add_linear(self, residual: int, x: int, weights: Weights, /) -> int:
        """In place."""
    def moe(
        self,
        x: int,
        scores: int,
        experts: Sequence[tuple[Weights, Weights, Weights]],
        scales: NDArray[np.float32],
        active: int,
        normalize: bool,
        activation: Activation,
    ) -> int:
        """The best experts, each (gate, up, down), weighed by the softmax of `scores` and by their `scales`."""
    def gather_rows(self, x: int, /) -> int: ...
    def kv_cache(self, heads: int, head_size: int, bits: int, window: int = 0) -> int: ...
    def attend(
        self,
        cache: int,
        q: int | None,
        k: int | None,
        v: int | None,
        rotation: int | None,
        scale: float,
        first_position: int = 0,
    ) -> int:
        """Rotates `q` and `k` in place, as far as the rotation goes. Without `q` it only stores; without `k`, reads."""
    def delta_net(
        self,
        mixed: int,
        decays: int,
        strengths: int,
        key_size: int,
        value_size: int,
        convolution: NDArray[np.float32],
        decay_rates: NDArray[np.float32],
        decay_biases: NDArray[np.float32],
        key_head_of: Sequence[int],
    ) -> int:
        """`mixed` is queries, keys and values before their convolution, which is flattened from [tap][channel].

        A head's state decays by exp(rate * softplus(decay + bias)), and is written with sigmoid(strength).
        """
    def row_log(self, width: int, /) -> int:
        """Room in the slot for one buffer's rows at the last few positions."""
    def previous_rows(self, log: int, x: int | None) -> int:
        """For each token, the row of the one before it: from `x` where that is in the step, else from the log."""
    def log_rows(self, log: int, x: int, /) -> None: ...
    def begin_section(self) -> None:
        """Later operations run apart from the earlier ones, on the same caches and logs."""
    @property
    def block_bytes(self) -> int: ...
    @property
    def slot_bytes(self) -> int:
        """What each sequence needs, zeroed at first, for the layers that cannot rewind."""
    def retain(self, x: int, /) -> None:
        """Keep a buffer's rows until its section runs again. A run retains its result; a new one voids all views."""
    def retained(self, x: int, /) -> NDArray[np.float32]: ...
    def run(
        self,
        result: int,
        tokens: Sequence[int],
        sequences: Sequence[tuple[int, int, NDArray[np.int32], NDArray[np.uint8] | None, int, int]],
        selected: Sequence[int],
        pool: NDArray[np.uint8],
        input_embeds: Sequence[tuple[int, NDArray[np.float32], bool]] = (),
    ) -> NDArray[np.float32]:
        """Runs the result's section. The result is a view, valid until the next run.

        Each sequence is (token count, first position, pages, slot, settled, settling). The slot's recurrent states
        cover the tokens below `settled`, and afterwards those below `settling`. Each insert is (first row, rows,
        joint), in order and within one sequence. The tokens of a joint one attend to each other in both directions.
        """
