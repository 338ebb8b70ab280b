"""The pool of KV blocks.

Each block points to the one before it, so a state is just its last block, and sharing any prefix costs one reference.
"""

import heapq
import itertools
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import BLOCK_TOKENS
from stoker.runtimes.base import Span
from stoker.runtimes.native.memory import anonymous_memory

# For `Program.run`: token count, first position, block table, slot, committed_len, commit_to.
SequenceArgs = tuple[int, int, NDArray[np.int32], NDArray[np.uint8] | None, int, int]

_EMPTY_TABLE = np.zeros(0, np.int32)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(slots=True, eq=False, repr=False)
class _Block:
    index: int
    previous: "_Block | None"
    references: int = 1  # from the states that end here, and from the blocks that follow


class SequenceState:
    """Builds its block table only when it must, so the prefix cache's many states cost a few bytes each."""

    __slots__ = ("blocks", "last", "length", "slot", "table")

    def __init__(self, last: _Block | None = None, length: int = 0) -> None:
        self.last = last
        self.length = length
        self.blocks: list[_Block] = []
        self.table: NDArray[np.int32] = _EMPTY_TABLE
        self.slot: Any = None  # used by `SlottedPool`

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

    def __init__(self, count: int, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self._mapping = anonymous_memory(count * block_bytes)
        self.memory = np.frombuffer(self._mapping, np.uint8).reshape(count, block_bytes)
        self._free = list(range(count))  # a heap: using the lowest block first keeps resident memory small

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def new_state(self) -> SequenceState:
        return SequenceState()

    def resumable(self, state: SequenceState, limit: int) -> int:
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
        state.last, state.length = None, 0
        state.blocks, state.table = [], _EMPTY_TABLE

    def reserve(self, state: SequenceState, length: int) -> bool:
        if length <= state.length:
            return True
        blocks = state.list_blocks()
        needed = self._blocks_needed(state, length)
        if needed <= 0:
            return True
        if needed > len(self._free):
            return False
        indices = [heapq.heappop(self._free) for _ in range(needed)]
        if shared := self._shared_block(state):
            self.memory[indices[0]] = self.memory[shared.index]
            self._keep_blocks(state, state.length // BLOCK_TOKENS)
        for index in indices:
            state.last = _Block(index, state.last)
            blocks.append(state.last)
        state.table = np.concatenate([state.table, np.array(indices, np.int32)])
        return True

    def advance(self, span: Span) -> SequenceArgs:
        """Adds the span's tokens to its state, and returns the kernels' arguments for them."""
        start = span.state.length
        span.state.length += len(span.tokens)
        return len(span.tokens), start, span.state.table, None, 0, 0

    def export_state(self, state: SequenceState, start: int) -> bytes:
        block, blocks = state.last, []
        for _ in range(start // BLOCK_TOKENS, blocks_for(state.length)):
            assert block
            blocks.append(self.memory[block.index].data)
            block = block.previous
        return b"".join(reversed(blocks))

    def import_state(self, state: SequenceState, length: int, data: bytes | memoryview) -> None:
        indices = state.table[state.length // BLOCK_TOKENS : blocks_for(length)]
        self.memory[indices] = np.frombuffer(data, np.uint8).reshape(len(indices), self.block_bytes)
        state.length = length

    def _shared_block(self, state: SequenceState) -> _Block | None:
        """Returns the block that is written next, if it is shared and must be copied first."""
        blocks, writing = state.list_blocks(), state.length // BLOCK_TOKENS
        return blocks[writing] if writing < len(blocks) and blocks[writing].references > 1 else None

    def _blocks_needed(self, state: SequenceState, length: int) -> int:
        kept = state.length // BLOCK_TOKENS if self._shared_block(state) else len(state.list_blocks())
        return max(0, blocks_for(length) - kept)

    def _withhold(self, count: int) -> list[int]:
        """Takes free blocks out of the pool to pay for a slot, and returns their memory to the system."""
        self._free.sort()  # a sorted list is a heap, and the highest blocks are the least likely to have been touched
        indices, block_bytes = self._free[-count:], self.block_bytes
        del self._free[-count:]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            neighbours = [index for _, index in run]
            start = -(-neighbours[0] * block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            end = (neighbours[-1] + 1) * block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if end > start:
                self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
        return indices

    def _give_back(self, indices: list[int]) -> None:
        for index in indices:
            heapq.heappush(self._free, index)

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
