"""KV blocks and slots in the GPU's memory."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from stoker.runtimes.native.backend import Slot
from stoker.runtimes.native.cuda.device import Device
from stoker.runtimes.native.cuda.driver import Allocation, Region


class CudaKVStorage:
    """Slots must be contiguous, so they have memory of their own, as large as the pool."""

    def __init__(self, device: Device, blocks: int, block_bytes: int, slot_bytes: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.slot_bytes = slot_bytes
        self._device = device
        self.pool = Allocation(blocks * block_bytes)
        slots = max(1, self.pool.size // slot_bytes) if slot_bytes else 0
        self._slots = Allocation(slots * slot_bytes)
        self._free_slots = [Region(self._slots.address + index * slot_bytes, slot_bytes) for index in range(slots)]

    def copy_block(self, source: int, target: int) -> None:
        self._device.copy(self._blocks_at(source), self._blocks_at(target))

    def read_blocks(self, indices: Sequence[int]) -> bytes:
        data = np.empty((len(indices), self.block_bytes), np.uint8)
        for rows, region in self._runs(indices):
            self._device.download(region.address, data[rows])
        return data.tobytes()

    def write_blocks(self, indices: Sequence[int], data: memoryview) -> None:
        blocks = np.frombuffer(data, np.uint8).reshape(len(indices), self.block_bytes)
        for rows, region in self._runs(indices):
            self._device.upload(region.address, blocks[rows])

    def discard_blocks(self, indices: Sequence[int]) -> None:
        pass

    def new_slot(self, source: Slot = None) -> Slot:
        slot = self._free_slots.pop()
        if source is None:
            self._device.clear(slot)
        else:
            self._device.copy(source, slot)
        return slot

    def free_slot(self, slot: Slot) -> None:
        self._free_slots.append(slot)

    def read_slot(self, slot: Slot) -> memoryview:
        self._device.download(slot.address, data := np.empty(slot.size, np.uint8))
        return data.data

    def write_slot(self, slot: Slot, data: memoryview) -> None:
        self._device.upload(slot.address, np.frombuffer(data, np.uint8).reshape(slot.size))

    def _blocks_at(self, first: int, count: int = 1) -> Region:
        return Region(self.pool.address + first * self.block_bytes, count * self.block_bytes)

    def _runs(self, indices: Sequence[int]) -> Iterator[tuple[slice, Region]]:
        """Yields each part of `indices` whose blocks are neighbours, and their memory."""
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            (start, first), *rest = run
            yield slice(start, start + 1 + len(rest)), self._blocks_at(first, 1 + len(rest))
