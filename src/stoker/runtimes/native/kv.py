"""Decides which KV blocks and state slots each sequence holds. Their memory is the backend's.

Each block points to the one before it, so a state is just its last block, and sharing any prefix costs one reference.
A slot holds a sequence's sliding windows and recurrent states, and cannot be truncated. A shared slot is a snapshot.
"""

import heapq
import struct
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import BLOCK_TOKENS, MAX_DRAFT_TOKENS
from stoker.runtimes.base import Span
from stoker.runtimes.native.backend import KVStorage, Slot, StepSequence
from stoker.runtimes.sizing import blocks_for

_EMPTY_TABLE = np.zeros(0, np.int32)
_COMMITTED_LEN = struct.Struct("<q")


@dataclass(slots=True, eq=False, repr=False)
class _Block:
    index: int
    previous: "_Block | None"
    references: int = 1  # from the states that end here, and from the blocks that follow


@dataclass(slots=True, eq=False)
class _SlotMemory:
    data: Slot
    blocks: list[int]  # withheld from the pool, so that the slot counts against KV memory
    references: int = 1


@dataclass(slots=True)
class StateSlot:
    memory: _SlotMemory | None = None  # a new state has none yet
    committed_len: int = 0  # tokens in the recurrent states; later ones are logged in the slot, to be replayed
    min_len: int | None = 0  # the shortest length that it can be truncated to; None if it cannot be resumed


@dataclass(slots=True, eq=False, repr=False)
class SequenceState:
    """Builds its block table only when it must, so the prefix cache's many states cost a few bytes each."""

    last: _Block | None = None
    length: int = 0
    blocks: list[_Block] = field(default_factory=list)
    table: NDArray[np.int32] = field(default_factory=lambda: _EMPTY_TABLE)
    slot: Any = None  # a `StateSlot` in a `SlottedPool`
    hidden: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # by position, for a `SharedKVHead`
    position_shift: int = 0  # RoPE's position less the index, for the last token of its last step

    def list_blocks(self) -> list[_Block]:
        if self.last and not self.blocks:
            block: _Block | None = self.last
            while block:
                self.blocks.append(block)
                block = block.previous
            self.blocks.reverse()
            self.table = np.array([block.index for block in self.blocks], np.int32)
        return self.blocks


class BlockPool:
    """Implements the state methods of `Runtime`, with copy-on-write."""

    def __init__(self, storage: KVStorage) -> None:
        self.storage = storage
        self.block_bytes = storage.block_bytes
        self.size = storage.blocks * storage.block_bytes
        self._free = list(range(storage.blocks))  # a heap: using the lowest block first keeps resident memory small

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def new_state(self) -> SequenceState:
        return SequenceState()

    def resumable_length(self, state: SequenceState, limit: int) -> int:
        return min(limit, state.length)

    def cost(self, tokens: int) -> int:
        return blocks_for(tokens) * self.block_bytes

    def share(self, state: SequenceState, length: int, *, snapshot: bool = True) -> SequenceState:
        if length == 0:
            return SequenceState()
        whole = length == state.length and not state.blocks
        last = state.last if whole else state.list_blocks()[blocks_for(length) - 1]
        assert last
        last.references += 1
        return SequenceState(last, length)

    def truncate(self, state: SequenceState, length: int) -> None:
        self._keep_blocks(state, blocks_for(length))
        state.length = length

    def free(self, state: SequenceState) -> None:
        self._release(state.last)
        state.last = None
        state.length = 0
        state.blocks = []
        state.table = _EMPTY_TABLE
        state.hidden = {}

    def reserve(self, state: SequenceState, length: int) -> bool:
        if length <= state.length:
            return True
        blocks = state.list_blocks()
        needed = self._blocks_needed(state, length)
        if not needed:
            return True
        if needed > self.free_blocks:
            return False
        indices = self._take(needed)
        if shared := self._shared_block(state):
            self.storage.copy_block(shared.index, indices[0])
            self._keep_blocks(state, state.length // BLOCK_TOKENS)
        for index in indices:
            state.last = _Block(index, state.last)
            blocks.append(state.last)
        state.table = np.concatenate([state.table, np.array(indices, np.int32)])
        return True

    def advance(self, span: Span) -> StepSequence:
        """Adds the span's tokens to its state, and returns their part of the step."""
        start = span.state.length
        span.state.length += len(span.tokens)
        return StepSequence(len(span.tokens), start, span.state.table)

    def export_state(self, state: SequenceState, start: int) -> bytes:
        block, indices = state.last, []
        for _ in range(start // BLOCK_TOKENS, blocks_for(state.length)):
            assert block
            indices.append(block.index)
            block = block.previous
        return self.storage.read_blocks(indices[::-1])

    def import_state(self, state: SequenceState, length: int, data: bytes | memoryview) -> None:
        indices = state.table[state.length // BLOCK_TOKENS : blocks_for(length)]
        self.storage.write_blocks(indices.tolist(), memoryview(data))
        state.length = length

    def _take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def _shared_block(self, state: SequenceState) -> _Block | None:
        """Returns the block that is written next, if it is shared and must be copied first."""
        blocks, writing = state.list_blocks(), state.length // BLOCK_TOKENS
        return blocks[writing] if writing < len(blocks) and blocks[writing].references > 1 else None

    def _blocks_needed(self, state: SequenceState, length: int) -> int:
        kept = state.length // BLOCK_TOKENS if self._shared_block(state) else len(state.list_blocks())
        return max(0, blocks_for(length) - kept)

    def _keep_blocks(self, state: SequenceState, count: int) -> None:
        blocks, dropped = state.list_blocks(), state.last
        del blocks[count:]
        state.table = state.table[:count]
        state.last = blocks[-1] if blocks else None
        if state.last:
            state.last.references += 1
        self._release(dropped)

    def _release(self, block: _Block | None) -> None:
        while block:
            block.references -= 1
            if block.references:
                return
            heapq.heappush(self._free, block.index)
            block = block.previous


class SlottedPool(BlockPool):
    def __init__(self, storage: KVStorage) -> None:
        super().__init__(storage)
        self._slot_blocks = -(-storage.slot_bytes // storage.block_bytes)
        # Fresh memory is slow to fault in, so unused slots are kept until the pool needs their blocks.
        self._unused: list[_SlotMemory] = []

    @property
    def free_blocks(self) -> int:
        return len(self._free) + len(self._unused) * self._slot_blocks

    def new_state(self) -> SequenceState:
        return SequenceState(slot=StateSlot())

    def resumable_length(self, state: SequenceState, limit: int) -> int:
        length = min(limit, state.length)
        return length if state.slot.min_len is not None and length >= state.slot.min_len else 0

    def cost(self, tokens: int) -> int:
        return super().cost(tokens) + self._slot_blocks * self.block_bytes

    def share(self, state: SequenceState, length: int, *, snapshot: bool = True) -> SequenceState:
        if length == 0:
            return self.new_state()
        shared = super().share(state, length)
        shared.slot = replace(state.slot, min_len=length) if snapshot else StateSlot(min_len=None)
        if shared.slot.memory:
            shared.slot.memory.references += 1
        return shared

    def truncate(self, state: SequenceState, length: int) -> None:
        super().truncate(state, length)
        if length == 0:
            self._release_slot(state)

    def free(self, state: SequenceState) -> None:
        super().free(state)
        self._release_slot(state)

    def reserve(self, state: SequenceState, length: int) -> bool:
        slot: StateSlot = state.slot
        if length <= state.length or (slot.memory and slot.memory.references == 1):
            return super().reserve(state, length)
        if self.free_blocks < self._slot_blocks + self._blocks_needed(state, length):
            return False
        withheld = self._reclaim_slot() if self._unused else self._withhold(self._slot_blocks)
        memory = _SlotMemory(self.storage.new_slot(slot.memory.data if slot.memory else None), withheld)
        if slot.memory:
            slot.memory.references -= 1
        slot.memory = memory
        return super().reserve(state, length)

    def advance(self, span: Span) -> StepSequence:
        count, start, table, *_ = super().advance(span)
        slot, committed_len = span.state.slot, span.state.slot.committed_len
        if span.num_draft_tokens < count:  # draft tokens stay uncommitted until a non-draft token follows
            slot.min_len = span.state.length - span.num_draft_tokens
        slot.committed_len = slot.min_len
        return StepSequence(count, start, table, slot.memory.data, committed_len, slot.committed_len)

    def export_state(self, state: SequenceState, start: int) -> bytes:
        blocks, slot = super().export_state(state, start), state.slot
        if not slot.memory:
            return blocks
        return b"".join((blocks, _COMMITTED_LEN.pack(slot.committed_len), self.storage.read_slot(slot.memory.data)))

    def import_state(self, state: SequenceState, length: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        size = (blocks_for(length) - blocks_for(state.length)) * self.block_bytes
        if snapshot := view[size:]:
            if len(snapshot) != _COMMITTED_LEN.size + self.storage.slot_bytes:
                raise ValueError("a snapshot has the wrong size")
            (committed_len,) = _COMMITTED_LEN.unpack_from(snapshot)
            if not max(0, length - MAX_DRAFT_TOKENS) <= committed_len <= length:
                raise ValueError("a snapshot's committed length is out of range")
        super().import_state(state, length, view[:size])
        state.slot.min_len = None
        if snapshot:
            state.slot.committed_len, state.slot.min_len = committed_len, length
            self.storage.write_slot(state.slot.memory.data, snapshot[_COMMITTED_LEN.size :])

    def _take(self, count: int) -> list[int]:
        while len(self._free) < count:
            for index in self._reclaim_slot():
                heapq.heappush(self._free, index)
        return super()._take(count)

    def _reclaim_slot(self) -> list[int]:
        """Gives an unused slot back to the storage, whose next new slot it becomes. Returns its withheld blocks."""
        memory = self._unused.pop()
        self.storage.free_slot(memory.data)
        return memory.blocks

    def _withhold(self, count: int) -> list[int]:
        """Takes free blocks out of the pool in exchange for a slot."""
        self._free.sort()  # a sorted list is a heap, and the highest blocks are the least likely to have been touched
        indices = self._free[-count:]
        del self._free[-count:]
        self.storage.discard_blocks(indices)
        return indices

    def _release_slot(self, state: SequenceState) -> None:
        memory = state.slot.memory
        state.slot = StateSlot()
        if memory:
            memory.references -= 1
            if not memory.references:
                self._unused.append(memory)
