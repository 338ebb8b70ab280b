"""The C++ kernels of the CPU backend. A device and its programs are not thread-safe. Bad arguments raise ValueError."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

STRIP_ROWS: int
BLOCK_TOKENS: int  # per KV block
SEGMENT_KEYS: int  # per softmax of attention
MAX_HEAD_SIZE: int
MAX_DRAFT_TOKENS: int  # per step, for a sequence with a slot
MAX_WINDOWED_SPAN: int  # the most tokens that such a sequence can have in one step
LOGGED_TOKENS: int  # the rows of a log in the slot
RANK_GROUP: int  # A low-rank term's rank is a multiple of this.

_Floats: TypeAlias = NDArray[np.float32]
_Bytes: TypeAlias = NDArray[np.uint8]

def supported_isas() -> list[str]:
    """Returns the instruction sets that this processor supports, fastest first."""

def check_step(limits: object, blocks: int, block_bytes: int, step: object) -> None:
    """Checks a `Step` against `StepLimits`, for a backend whose slots are pairs of an address and a size."""

def prepare_sample(request: object) -> tuple[bytes, bytes]:
    """Checks a `SampleRequest` without reading its logits. Returns the two lists of `csrc/cpu/penalties.h`."""

class Device:
    """The kernels of one instruction set, and their threads."""

    def __init__(self, isa: str, groups: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Each group is a number of threads, and the logical CPUs that they stay on. With none, they run anywhere."""
    def set_active_threads(self, threads: int) -> None:
        """Makes later calls use only the first `threads` threads."""
    def trace(self, threads: int, function: Callable[[], object]) -> list[tuple[str, float]]:
        """Calls the function, whose jobs are cut for `threads` but run on one. Returns events and their seconds.

        An "operation" or a "job" is recorded when it starts, and a "task" when it ends. At a "pause", the workers would
        sleep. The first event is "start", and the last is "end".
        """
    def encode(self, weights: _Floats, importance: _Floats, format: str, packed: _Bytes) -> None: ...
    def sample(self, requests: tuple[object, ...]) -> list[tuple[int, float, list[int], list[float], list[float]]]:
        """Takes `SampleRequest`s, and returns the fields of a `Sample` for each."""
    def compile(self, graph: object, weights: _Bytes, allocations: Sequence[int]) -> CompiledGraph:
        """Compiles a `Graph`. Buffers with equal numbers in `allocations` share memory."""

class Adapter: ...

class CompiledGraph:
    def make_adapter(self, terms: dict[int, Any]) -> Adapter:
        """Takes a `LowRank` for each target that the adapter changes."""
    def run(self, section: int, pool: _Bytes, step: object) -> None:
        """Runs a `Step`."""
    def read(self, buffer: int, /) -> _Floats: ...
