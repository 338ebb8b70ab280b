"""The interface of a backend, which compiles a graph for one kind of device and owns that device's memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.graph.operations import Buffer, Floats
from stoker.runtimes.sampling import Sample, SampleRequest

# An opaque handle to the memory of one sequence's sliding windows and recurrent states.
Slot = Any


class StepSequence(NamedTuple):
    """The tokens that one sequence has in a step."""

    length: int
    position: int  # of the first of them
    block_table: NDArray[np.int32]
    slot: Slot = None
    # The slot's recurrent states cover `committed_len` tokens before the step, and `commit_to` tokens after it.
    committed_len: int = 0
    commit_to: int = 0


class Step(NamedTuple):
    tokens: Sequence[int]
    sequences: Sequence[StepSequence]
    selected: Sequence[int] = ()  # the rows that `GatherRows` keeps
    # Each is (first row, rows, whether they attend in both directions). They are sorted, and each is in one sequence.
    input_embeds: Sequence[tuple[int, Floats, bool]] = ()
    # RoPE's positions as [token][axis], such as an image's row and column. The default is the place in the sequence.
    positions: NDArray[np.int32] | None = None
    # Unless this is empty, it has each sequence's result of `CpuProgram.make_adapter`, or None.
    adapters: Sequence[Any] = ()


class KVStorage(Protocol):
    """The pool's KV blocks and the slots. Their bytes mean the same on every backend."""

    blocks: int
    block_bytes: int
    slot_bytes: int

    def copy_block(self, source: int, target: int) -> None: ...

    def read_blocks(self, indices: Sequence[int]) -> bytes: ...

    def write_blocks(self, indices: Sequence[int], data: memoryview) -> None:
        """ValueError says that `data` has the wrong size."""

    def discard_blocks(self, indices: Sequence[int]) -> None:
        """Says that these blocks, which are in order, are unused, so that slots can have their memory."""

    def new_slot(self, source: Slot = None) -> Slot:
        """Returns a copy of `source`, or a slot of zeros."""

    def free_slot(self, slot: Slot) -> None: ...

    def read_slot(self, slot: Slot) -> memoryview: ...

    def write_slot(self, slot: Slot, data: memoryview) -> None: ...


class Program(Protocol):
    """A compiled graph, with its weights and buffers. It is not thread-safe."""

    def run(self, step: Step, kv: KVStorage, section: int = 0) -> None:
        """ValueError says that an index in the step is out of range."""

    def read(self, output: Buffer) -> Floats:
        """Returns the rows of a buffer that is marked as an output. They are valid until its section runs again."""

    def view(self, output: Buffer) -> Floats:
        """Like `read`, but the rows stay on the device, where `sample` takes them. See `Runtime.step` for their use."""


class Backend(Protocol):
    def compile(self, graph: Graph, weights: NDArray[np.uint8]) -> Program:
        """`weights` holds the packed matrices, each at its offset."""

    def allocate_kv(self, blocks: int, block_bytes: int, slot_bytes: int = 0) -> KVStorage:
        """Slots get as many bytes as the blocks, and there is room for at least one."""

    def sample(self, requests: Sequence[SampleRequest], /) -> list[Sample]:
        """Implements `Runtime.sample` for the logits of this backend's programs."""
