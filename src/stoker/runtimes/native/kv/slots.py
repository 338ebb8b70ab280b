"""State slots, which hold a sequence's sliding windows and recurrent states. They cannot be truncated.

A shared slot is a snapshot, and is copied on write.
"""

import struct
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker.runtimes.base import Span
from stoker.runtimes.native.kv.blocks import BlockPool, SequenceArgs, SequenceState, blocks_for
from stoker.runtimes.native.memory import anonymous_memory

_COMMITTED_LEN = struct.Struct("<q")


@dataclass(slots=True, eq=False)
class _SlotMemory:
    data: NDArray[np.uint8]
    blocks: list[int]  # withheld from the pool to pay for it
    references: int = 1


@dataclass(slots=True)
class StateSlot:
    memory: _SlotMemory | None = None  # a new state has none yet
    committed_len: int = 0  # tokens in the recurrent states; later ones are logged in the slot, to be replayed
    min_len: int | None = 0  # the shortest length that it can be truncated to; None if it cannot be resumed


class SlottedPool(BlockPool):
    def __init__(self, count: int, block_bytes: int, slot_bytes: int) -> None:
        super().__init__(count, block_bytes)
        self._slot_bytes = slot_bytes
        self._slot_blocks = -(-slot_bytes // block_bytes)
        self._spare: list[NDArray[np.uint8]] = []  # the last slot freed, because fresh memory is slow to fault in

    def new_state(self) -> SequenceState:
        state = super().new_state()
        state.slot = StateSlot()
        return state

    def resumable(self, state: SequenceState, limit: int) -> int:
        length = min(limit, state.length)
        return length if state.slot.min_len is not None and length >= state.slot.min_len else 0

    def cost(self, tokens: int) -> int:
        return super().cost(tokens) + self._slot_blocks * self.block_bytes

    def share(self, state: SequenceState, length: int, *, snapshot: bool = True) -> SequenceState:
        shared = super().share(state, length)
        shared.slot = replace(state.slot, min_len=length) if snapshot else StateSlot(min_len=None)
        if length == 0:
            shared.slot = StateSlot()
        elif shared.slot.memory:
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
        data = self._spare.pop() if self._spare else np.frombuffer(anonymous_memory(self._slot_bytes), np.uint8)
        memory = _SlotMemory(data, self._withhold(self._slot_blocks))
        memory.data[:] = slot.memory.data if slot.memory else 0
        if slot.memory:
            slot.memory.references -= 1
        slot.memory = memory
        return super().reserve(state, length)

    def advance(self, span: Span) -> SequenceArgs:
        count, start, table, *_ = super().advance(span)
        slot, committed_len = span.state.slot, span.state.slot.committed_len
        if span.num_draft_tokens < count:  # draft tokens stay uncommitted until a token that is no draft follows
            slot.min_len = span.state.length - span.num_draft_tokens
        slot.committed_len = slot.min_len
        return count, start, table, slot.memory.data, committed_len, slot.committed_len

    def export_state(self, state: SequenceState, start: int) -> bytes:
        blocks, slot = super().export_state(state, start), state.slot
        return b"".join((blocks, _COMMITTED_LEN.pack(slot.committed_len), slot.memory.data)) if slot.memory else blocks

    def import_state(self, state: SequenceState, length: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        size = (blocks_for(length) - blocks_for(state.length)) * self.block_bytes
        super().import_state(state, length, view[:size])
        state.slot.min_len = None
        if len(view) > size:
            (state.slot.committed_len,) = _COMMITTED_LEN.unpack_from(view, size)
            state.slot.min_len = length
            state.slot.memory.data[:] = np.frombuffer(view[size + _COMMITTED_LEN.size :], np.uint8)

    def _release_slot(self, state: SequenceState) -> None:
        memory = state.slot.memory
        state.slot = StateSlot()
        if memory:
            memory.references -= 1
            if not memory.references:
                self._give_back(memory.blocks)
                self._spare = [memory.data]
