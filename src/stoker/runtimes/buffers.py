"""States for a library that wants each sequence's keys and values in tensors of their own.

A buffer is one such set of tensors. Any number of states read a prefix of it, and at most one writes, beyond them all.
A state that must write where another reads gets a copy, so two continuations of a prefix hold that prefix twice.
Recurrent layers' tensors are replaced by each step, never changed, so a snapshot of them is a reference.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stoker.runtimes.base import Capabilities

BLOCK_TOKENS = 32
_SPARE_TOKENS = 256  # while memory is plentiful, a buffer grows by at least so many
_LEAST_TOKEN_BYTES = 64  # where every layer is recurrent, the cache's blocks must still be bounded


class Shape(NamedTuple):
    dims: tuple[int, ...]
    dtype: Any
    itemsize: int

    @property
    def size(self) -> int:
        return math.prod(self.dims) * self.itemsize

    def of(self, tokens: int) -> "Shape":
        return self._replace(dims=(*self.dims[:2], tokens, *self.dims[3:]))


@dataclass(frozen=True)
class Layout:
    growing: Sequence[Shape]  # each as [1, heads, 1 token, width]
    recurrent: Sequence[Shape]

    @property
    def token_bytes(self) -> int:
        return max(_LEAST_TOKEN_BYTES, sum(shape.size for shape in self.growing))

    @property
    def snapshot_bytes(self) -> int:
        return sum(shape.size for shape in self.recurrent)


@dataclass(slots=True, eq=False)
class Buffer:
    tensors: list[Any]
    capacity: int = 0
    claim: int = 0  # the part of the capacity that cannot be taken back
    readers: list[int] = field(default_factory=list)  # their lengths, in order
    writer: "BufferState | None" = None
    binding: Any = None  # the runtime's own, until the tensors move


@dataclass(slots=True, eq=False)
class _Snapshot:
    tensors: list[Any]  # empty while they are unknown
    length: int  # they are those after so many tokens
    log: Sequence[int] = ()  # tokens that follow, which can be run again
    users: int = 1

    def set(self, tensors: list[Any], length: int, log: Sequence[int] = ()) -> None:
        self.tensors, self.length, self.log = tensors, length, log

    def reaches(self, length: int) -> bool:
        return bool(self.tensors) and 0 <= length - self.length <= len(self.log)


@dataclass(slots=True, eq=False)
class BufferState:
    buffer: Buffer
    length: int = 0
    snapshot: _Snapshot | None = None


class BufferPool(ABC):
    """Who holds which memory. Tensors are sliced as numpy's are."""

    def __init__(self, layout: Layout, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._layout = layout
        self._token_bytes, self._snapshot_bytes = layout.token_bytes, layout.snapshot_bytes
        self._buffers: set[Buffer] = set()  # those with a capacity
        self.claimed = self.allocated = 0  # bytes

    @abstractmethod
    def _zeros(self, shape: Shape) -> Any: ...

    def _moved(self, tensor: Any, keep: int, shape: Shape) -> Any:
        """A new tensor that begins with `keep` tokens of an old one."""
        moved = self._zeros(shape)
        if keep:
            moved[:, :, :keep] = tensor[:, :, :keep]
        return moved

    def new_state(self) -> BufferState:
        return BufferState(Buffer([None] * len(self._layout.growing), readers=[0]))

    def resumable(self, state: BufferState, limit: int) -> int:
        length = min(limit, state.length)
        return length if not self._layout.recurrent or (state.snapshot and state.snapshot.reaches(length)) else 0

    def share(self, state: BufferState, length: int, *, snapshot: bool = True) -> BufferState:
        if not length:
            return self.new_state()
        shared = BufferState(state.buffer, length)
        insort(state.buffer.readers, length)
        if snapshot and state.snapshot and state.snapshot.reaches(length):
            shared.snapshot = state.snapshot
            state.snapshot.users += 1
        return shared

    def truncate(self, state: BufferState, length: int) -> None:
        buffer = state.buffer
        if buffer.writer is not state or (buffer.readers and buffer.readers[-1] > length):
            self._leave(state)
            insort(buffer.readers, length)
            self._settle(buffer)
        state.length = length

    def free(self, state: BufferState) -> None:
        self._leave(state)
        self._settle(state.buffer)
        self._drop_snapshot(state)

    def reserve(self, state: BufferState, length: int) -> bool:
        if length <= state.length:
            return True
        buffer, snapshot = state.buffer, state.snapshot
        in_place = buffer.writer is state or (buffer.writer is None and buffer.readers[-1] == state.length)
        more_tokens = max(0, self._rounded(length) - (buffer.claim if in_place else 0))
        snapshot_bytes = 0 if snapshot and snapshot.users == 1 else self._snapshot_bytes
        if self.claimed + more_tokens * self._token_bytes + snapshot_bytes > self.capabilities.memory:
            return False
        if snapshot_bytes:
            self._drop_snapshot(state)
            state.snapshot = replace(snapshot, users=1) if snapshot else _Snapshot([], 0)
            self.claimed += snapshot_bytes
            self._allocate(snapshot_bytes)
        target = buffer if in_place else Buffer(list(buffer.tensors))
        target.claim += more_tokens
        self.claimed += more_tokens * self._token_bytes
        if target.claim > target.capacity:
            ample = min(-(-target.claim // _SPARE_TOKENS) * _SPARE_TOKENS, max(target.claim, self.capabilities.context))
            fits = self.allocated + (ample - target.capacity) * self._token_bytes <= self.capabilities.memory
            self._resize(target, state.length, ample if fits else target.claim)
        if target.writer is not state:
            self._leave(state)
            state.buffer, target.writer = target, state
            self._settle(buffer)
        return True

    def cost(self, tokens: int) -> int:
        return self._rounded(tokens) * self._token_bytes + self._snapshot_bytes

    def _rounded(self, tokens: int) -> int:
        """Growing is copying, so long buffers grow by up to an eighth."""
        unit = max(BLOCK_TOKENS, 1 << max(0, tokens.bit_length() - 4))
        whole_context = -(-max(tokens, self.capabilities.context) // BLOCK_TOKENS) * BLOCK_TOKENS
        return min(-(-tokens // unit) * unit, whole_context)

    def _leave(self, state: BufferState) -> None:
        if (buffer := state.buffer).writer is state:
            buffer.writer = None
        else:
            del buffer.readers[bisect_left(buffer.readers, state.length)]

    def _settle(self, buffer: Buffer) -> None:
        """Give up the claim to what nobody holds. The memory itself is taken back only when another needs it."""
        if buffer.writer is None:
            claim = self._rounded(buffer.readers[-1] if buffer.readers else 0)
            self.claimed -= (buffer.claim - claim) * self._token_bytes
            buffer.claim = claim
            if not claim:
                self.allocated -= buffer.capacity * self._token_bytes
                buffer.tensors, buffer.capacity, buffer.binding = [None] * len(buffer.tensors), 0, None
                self._buffers.discard(buffer)

    def _drop_snapshot(self, state: BufferState) -> None:
        if snapshot := state.snapshot:
            state.snapshot, snapshot.users = None, snapshot.users - 1
            if not snapshot.users:
                self.claimed -= self._snapshot_bytes
                self.allocated -= self._snapshot_bytes

    def _allocate(self, size: int) -> None:
        self.allocated += size
        if size > 0 and self.allocated > self.capabilities.memory:
            for buffer in sorted(self._buffers, key=lambda buffer: buffer.claim - buffer.capacity):
                if self.allocated > self.capabilities.memory and buffer.capacity > buffer.claim:
                    self._resize(buffer, buffer.claim, buffer.claim)

    def _resize(self, buffer: Buffer, keep: int, capacity: int) -> None:
        self._allocate((capacity - buffer.capacity) * self._token_bytes)
        buffer.capacity, buffer.binding = capacity, None
        self._buffers.add(buffer)
        for index, shape in enumerate(self._layout.growing):  # one at a time, so that little is held twice
            buffer.tensors[index] = self._moved(buffer.tensors[index], keep, shape.of(capacity))
