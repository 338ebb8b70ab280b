"""A llama.cpp context as a `Runtime`. It maps thousands of states onto llama.cpp's few sequence ids.

A state is a path in a tree of KV blocks, which hold no data and only count llama.cpp's cells. llama.cpp keeps a cell
while any sequence id holds it, so only growing states and the tree's leaves need an id.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stoker.block_files import BLOCK_TOKENS
from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.cpu_sampler import CpuSampler
from stoker.runtimes.llamacpp.context import Context, SeqSpan
from stoker.runtimes.llamacpp.sizing import ByteCosts
from stoker.runtimes.sizing import blocks_for

_SIZE = struct.Struct("<Q")  # an export is the size of its cells, the cells, and an optional snapshot


@dataclass(slots=True, eq=False, repr=False)
class _Block:
    previous: "_Block | None"
    holders: set["Seq"]
    references: int = 1  # states that end here, and blocks that follow


@dataclass(slots=True, eq=False, repr=False)
class Seq:
    id: int
    blocks: list[_Block] = field(default_factory=list)
    growing: bool = False


@dataclass(slots=True, eq=False)
class SeqState:
    last: _Block | None = None  # the last reserved block
    length: int = 0
    seq: Seq | None = None  # set by the first reservation
    snapshot: memoryview | None = None  # the partial state, while `seq` is None
    complete: bool = True  # False if the partial state is missing

    @property
    def holder(self) -> Seq:
        """Any sequence that holds the state's tokens."""
        assert self.last
        return self.seq or next(iter(self.last.holders))


class SeqIdPool:
    def __init__(self, context: Context, blocks: int) -> None:
        self._context = context
        self._free_blocks = blocks
        self.scratch = context.num_seqs - 1  # empty between calls
        self._unused = [Seq(number) for number in reversed(range(self.scratch))]

    def prefix(self, state: SeqState, length: int) -> SeqState:
        if length == 0:
            return SeqState()
        last = state.holder.blocks[blocks_for(length) - 1]
        last.references += 1
        return SeqState(last, length)

    def grow(self, state: SeqState, length: int) -> bool:
        """Gives the state its own sequence with blocks for `length` tokens, or returns False and changes nothing."""
        seq = state.seq or self._idle_seq(state)
        kept = len(seq.blocks) if seq else state.length // BLOCK_TOKENS
        if blocks_for(length) - kept > self._free_blocks or not (seq or self._unused):
            return False
        if seq is None:
            seq = self._fork(state)
        elif state.seq is None:
            self._context.truncate_kv(seq.id, state.length)
        state.seq = seq
        seq.growing = True
        for _ in range(kept, blocks_for(length)):
            state.last = _Block(state.last, {seq})
            seq.blocks.append(state.last)
            self._free_blocks -= 1
        return True

    def shrink(self, state: SeqState, length: int) -> bool:
        """Truncates a state in place. Returns False if it has no sequence, or if others share the removed blocks."""
        seq = state.seq
        if not seq or not length or any(block.references > 1 for block in seq.blocks[length // BLOCK_TOKENS :]):
            return False
        self._context.truncate(seq.id, length)
        self._free_blocks += len(seq.blocks) - blocks_for(length)
        del seq.blocks[blocks_for(length) :]
        state.last = seq.blocks[-1]
        state.length = length
        return True

    def release(self, state: SeqState) -> None:
        if state.seq:
            state.seq.growing = False
        self._unref(state.last)
        state.last = state.seq = state.snapshot = None
        state.length = 0
        state.complete = True

    def _idle_seq(self, state: SeqState) -> Seq | None:
        """Finds a sequence that ends where the state does, and that it can append to without affecting others."""
        last = state.last
        if last is None or (state.length % BLOCK_TOKENS and last.references > 1):
            return None
        return next((seq for seq in last.holders if not seq.growing and seq.blocks[-1] is last), None)

    def _fork(self, state: SeqState) -> Seq:
        """Copies the state to an unused id. It shares the full blocks, and `grow` counts a new one for the rest."""
        seq = self._unused.pop()
        if before := state.last:
            source = state.holder
            self._context.copy(source.id, seq.id, 0, state.length)
            seq.blocks = source.blocks[: state.length // BLOCK_TOKENS]
            seq.growing = True
            for block in seq.blocks:
                block.holders.add(seq)
            state.last = seq.blocks[-1] if seq.blocks else None
            if state.last:
                state.last.references += 1
            self._unref(before)
        return seq

    def _unref(self, block: _Block | None) -> None:
        holders = list(block.holders) if block else []
        while block:
            block.references -= 1
            if block.references:
                break
            self._free_blocks += 1
            block = block.previous
        for seq in holders:
            if not seq.growing:
                self._trim(seq)

    def _trim(self, seq: Seq) -> None:
        """Drops unreferenced blocks, and frees the id if another sequence holds the rest."""
        blocks = seq.blocks
        before = len(blocks)
        while blocks and not blocks[-1].references:
            blocks.pop()
        if not blocks or len(blocks[-1].holders) > 1:
            while blocks:
                blocks.pop().holders.remove(seq)
            self._unused.append(seq)
        if len(blocks) < before:
            self._context.truncate_kv(seq.id, len(blocks) * BLOCK_TOKENS)


class LlamaCppRuntime:
    def __init__(
        self, context: Context, blocks: int, costs: ByteCosts, capabilities: Capabilities, threads: int
    ) -> None:
        self._context = context
        self._pool = SeqIdPool(context, blocks)
        self._costs = costs
        self.capabilities = capabilities
        self.sample = CpuSampler.with_threads(threads)

    def new_state(self) -> SeqState:
        return SeqState()

    def resumable_length(self, state: SeqState, limit: int) -> int:
        length = min(limit, state.length)
        model = self._context.model
        if self.capabilities.can_truncate or (state.complete and length == state.length):
            return length
        if state.complete and state.seq and model.window and not model.recurrent:
            return length if 0 <= self._context.min_position(state.seq.id) <= max(0, length + 1 - model.window) else 0
        return 0

    def share(self, state: SeqState, length: int, *, snapshot: bool = True) -> SeqState:
        shared = self._pool.prefix(state, length)
        if length and not self.capabilities.can_truncate:
            shared.snapshot = self._snapshot(state, length) if snapshot else None
            shared.complete = shared.snapshot is not None
        return shared

    def truncate(self, state: SeqState, length: int) -> None:
        if not self._pool.shrink(state, length):
            kept = self.share(state, length)
            self._pool.release(state)
            state.last = kept.last
            state.length = length
            state.snapshot = kept.snapshot
            state.complete = kept.complete

    def free(self, state: SeqState) -> None:
        self._pool.release(state)

    def reserve(self, state: SeqState, length: int) -> bool:
        if length <= state.length:
            return True
        if not self._pool.grow(state, length):
            return False
        if state.snapshot is not None:
            self._context.restore(state.holder.id, state.snapshot, partial=True)
            state.snapshot = None
        return True

    def cost(self, tokens: int) -> int:
        return blocks_for(tokens) * self._costs.block + self._costs.snapshot

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        logits = self._context.decode([SeqSpan(s.state.seq.id, s.state.length, s.tokens, s.logit_rows) for s in spans])
        for span in spans:
            span.state.length += len(span.tokens)
        return logits

    def export_state(self, state: SeqState, start: int) -> bytes:
        with self._scratch() as scratch:
            self._context.copy(state.holder.id, scratch, start, state.length)
            cells = self._context.save(scratch, partial=False)
        snapshot = None if self.capabilities.can_truncate else self._snapshot(state, state.length)
        return b"".join((_SIZE.pack(len(cells)), cells, snapshot or b""))

    def import_state(self, state: SeqState, length: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        seq_id = state.holder.id
        if len(view) < _SIZE.size or (end := _SIZE.size + _SIZE.unpack_from(view)[0]) > len(view):
            raise ValueError("a state is cut short")
        with self._scratch() as scratch:  # restoring replaces a sequence's whole content
            self._context.restore(scratch, view[_SIZE.size : end], partial=False)
            self._context.copy(scratch, seq_id, state.length, length)
        if snapshot := view[end:]:
            self._context.restore(seq_id, snapshot, partial=True)
        state.length = length
        state.complete = self.capabilities.can_truncate or bool(snapshot)

    def _snapshot(self, state: SeqState, length: int) -> memoryview | None:
        if self.resumable_length(state, length) != length:
            return None
        if state.seq is None:
            return state.snapshot
        if length == state.length:
            return self._context.save(state.seq.id, partial=True)
        with self._scratch() as scratch:
            self._context.copy(state.seq.id, scratch, 0, length)
            return self._context.save(scratch, partial=True)

    @contextmanager
    def _scratch(self) -> Iterator[int]:
        try:
            yield self._pool.scratch
        finally:
            self._context.truncate(self._pool.scratch, 0)
