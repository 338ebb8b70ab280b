"""States with layers that cannot rewind: beside its pages, each has a slot for its windows and recurrent states.

A shared slot is a snapshot. Whoever writes next copies it first.
"""

import mmap
import struct
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker.runtimes.native.kv.blocks import PagedState, PagePool, pages_for, prefer_huge_pages

_SETTLED = struct.Struct("<q")


@dataclass(slots=True, eq=False)
class _Memory:
    data: NDArray[np.uint8]
    pages: list[int]  # what it counts as, in the pool
    references: int = 1


@dataclass(slots=True)
class Slot:
    memory: _Memory | None = None  # a new state has none yet
    settled: int = 0  # the recurrent states cover so many tokens; the later ones are in the slot's logs
    final: int | None = 0  # the state can be truncated to this length. None while it is being imported.


class SlottedPool(PagePool):
    def __init__(self, count: int, block_bytes: int, slot_bytes: int) -> None:
        super().__init__(count, block_bytes)
        self._slot_bytes = slot_bytes
        self._slot_pages = -(-slot_bytes // block_bytes)
        self._spare: list[NDArray[np.uint8]] = []  # fresh memory is slow to touch

    def new_state(self) -> PagedState:
        state = super().new_state()
        state.slot = Slot()
        return state

    def resumable(self, state: PagedState, limit: int) -> int:
        length = min(limit, state.length)
        return length if state.slot.final is not None and length >= state.slot.final else 0

    def cost(self, tokens: int) -> int:
        return super().cost(tokens) + self._slot_pages * int(self.memory.shape[1])

    def share(self, state: PagedState, length: int, *, snapshot: bool = True) -> PagedState:
        shared = super().share(state, length)
        shared.slot = replace(state.slot, final=length) if snapshot else Slot(final=None)
        if length == 0:
            shared.slot = Slot()
        elif shared.slot.memory:
            shared.slot.memory.references += 1
        return shared

    def truncate(self, state: PagedState, length: int) -> None:
        super().truncate(state, length)
        if length == 0:
            self._release_slot(state)

    def free(self, state: PagedState) -> None:
        super().free(state)
        self._release_slot(state)

    def reserve(self, state: PagedState, length: int) -> bool:
        slot: Slot = state.slot
        if length <= state.length or (slot.memory and slot.memory.references == 1):
            return super().reserve(state, length)
        if self.free_pages < self._slot_pages + self._pages_needed(state, length):
            return False
        memory = _Memory(self._spare.pop() if self._spare else self._new_memory(), self._set_aside(self._slot_pages))
        memory.data[:] = slot.memory.data if slot.memory else 0
        if slot.memory:
            slot.memory.references -= 1
        slot.memory = memory
        return super().reserve(state, length)

    def export_state(self, state: PagedState, start: int) -> bytes:
        pages, slot = super().export_state(state, start), state.slot
        return b"".join((pages, _SETTLED.pack(slot.settled), slot.memory.data)) if slot.memory else pages

    def import_state(self, state: PagedState, length: int, data: bytes | memoryview) -> None:
        view, size = memoryview(data), (pages_for(length) - pages_for(state.length)) * self.memory.shape[1]
        super().import_state(state, length, view[:size])
        state.slot.final = None
        if len(view) > size:
            (state.slot.settled,), state.slot.final = _SETTLED.unpack_from(view, size), length
            state.slot.memory.data[:] = np.frombuffer(view[size + _SETTLED.size :], np.uint8)

    def _new_memory(self) -> NDArray[np.uint8]:
        memory = mmap.mmap(-1, self._slot_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        prefer_huge_pages(memory)
        return np.frombuffer(memory, np.uint8)

    def _release_slot(self, state: PagedState) -> None:
        memory, state.slot = state.slot.memory, Slot()
        if memory:
            memory.references -= 1
            if not memory.references:
                self._take_back(memory.pages)
                self._spare = [memory.data]
