"""A llama.cpp context as a `Runtime`."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.llamacpp.context import Context, Run
from stoker.runtimes.llamacpp.lanes import LanePool, LaneState, pages_for
from stoker.runtimes.llamacpp.sizing import Costs

_SIZE = struct.Struct("<Q")  # an export begins with that of its cells, and may end with a snapshot


class LlamaCppRuntime:
    def __init__(self, context: Context, pages: int, costs: Costs, capabilities: Capabilities) -> None:
        self._context = context
        self._pool = LanePool(context, pages)
        self._costs = costs
        self.capabilities = capabilities

    def new_state(self) -> LaneState:
        return LaneState()

    def resumable(self, state: LaneState, limit: int) -> int:
        length, model = min(limit, state.length), self._context.model
        if self.capabilities.can_truncate or (state.complete and length == state.length):
            return length
        if state.complete and state.lane and model.window and not model.recurrent:
            return length if 0 <= self._context.oldest(state.lane.id) <= max(0, length + 1 - model.window) else 0
        return 0

    def share(self, state: LaneState, length: int, *, snapshot: bool = True) -> LaneState:
        shared = self._pool.prefix(state, length)
        if length and not self.capabilities.can_truncate:
            shared.snapshot = self._snapshot(state, length) if snapshot else None
            shared.complete = shared.snapshot is not None
        return shared

    def truncate(self, state: LaneState, length: int) -> None:
        if not self._pool.shrink(state, length):
            kept = self.share(state, length)
            self._pool.release(state)
            state.last, state.length, state.snapshot, state.complete = kept.last, length, kept.snapshot, kept.complete

    def free(self, state: LaneState) -> None:
        self._pool.release(state)

    def reserve(self, state: LaneState, length: int) -> bool:
        if length <= state.length:
            return True
        if not self._pool.grow(state, length):
            return False
        if state.snapshot is not None:
            self._context.restore(state.holder.id, state.snapshot, partial=True)
            state.snapshot = None
        return True

    def cost(self, tokens: int) -> int:
        return pages_for(tokens) * self._costs.page + self._costs.snapshot

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        logits = self._context.decode([Run(s.state.lane.id, s.state.length, s.tokens, s.logit_rows) for s in spans])
        for span in spans:
            span.state.length += len(span.tokens)
        return logits

    def export_state(self, state: LaneState, start: int) -> bytes:
        with self._scratch() as scratch:
            self._context.copy(state.holder.id, scratch, start, state.length)
            cells = self._context.save(scratch, partial=False)
        snapshot = None if self.capabilities.can_truncate else self._snapshot(state, state.length)
        return b"".join((_SIZE.pack(len(cells)), cells, snapshot or b""))

    def import_state(self, state: LaneState, length: int, data: bytes | memoryview) -> None:
        view, lane = memoryview(data), state.holder.id
        end = _SIZE.size + _SIZE.unpack_from(view)[0]
        with self._scratch() as scratch:  # restoring replaces all that a lane holds
            self._context.restore(scratch, view[_SIZE.size : end], partial=False)
            self._context.copy(scratch, lane, state.length, length)
        if snapshot := view[end:]:
            self._context.restore(lane, snapshot, partial=True)
        state.length, state.complete = length, self.capabilities.can_truncate or bool(snapshot)

    def _snapshot(self, state: LaneState, length: int) -> memoryview | None:
        if self.resumable(state, length) != length:
            return None
        if state.lane is None:
            return state.snapshot
        if length == state.length:
            return self._context.save(state.lane.id, partial=True)
        with self._scratch() as scratch:
            self._context.copy(state.lane.id, scratch, 0, length)
            return self._context.save(scratch, partial=True)

    @contextmanager
    def _scratch(self) -> Iterator[int]:
        try:
            yield self._pool.scratch
        finally:
            self._context.rewind(self._pool.scratch, 0)
