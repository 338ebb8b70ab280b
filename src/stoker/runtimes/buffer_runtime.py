"""What a runtime over a `BufferPool` does whatever its library: drafts on recurrent layers, export and import.

A recurrent layer cannot take back a draft. So after one, a snapshot stays where it was and logs the tokens, and the
next pass begins with those that were accepted.
"""

import struct
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.runtimes.base import Span
from stoker.runtimes.buffers import BufferPool, BufferState, Shape

_LONGEST_REPLAY = 8  # a longer log gets a pass of its own, or one draft after another would let it grow for ever
_NO_SNAPSHOT = -1


class BufferRuntime(BufferPool):
    @abstractmethod
    def _run(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """A step in which nothing is tentative. It reads `_recurrent`, and calls `_advance`."""

    @abstractmethod
    def _to_bytes(self, tensor: Any) -> bytes: ...

    @abstractmethod
    def _from_bytes(self, data: memoryview, shape: Shape) -> Any: ...

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        for span in spans:
            self._prepare(span.state, span.state.length + len(span.tokens))
        if not self._layout.recurrent:
            return self._run(spans)
        spans = [self._with_replay(span) for span in spans]
        drafts = [(span, span.state.length, self._recurrent(span.state)) for span in spans if span.num_draft_tokens]
        logits = self._run(spans)
        for span, length, tensors in drafts:
            span.state.snapshot.set(tensors, length, span.tokens)
        return logits

    def export_state(self, state: BufferState, start: int) -> bytes:
        """The log's length and its tokens, the keys and values, and the snapshot."""
        tensors = [tensor[:, :, start : state.length] for tensor in state.buffer.tensors]
        head = [_NO_SNAPSHOT]
        if (snapshot := state.snapshot) and snapshot.reaches(state.length):
            log = snapshot.log[: state.length - snapshot.length]
            head = [len(log), *log]
            tensors += snapshot.tensors
        return b"".join([struct.pack(f"<{len(head)}i", *head), *map(self._to_bytes, tensors)])

    def import_state(self, state: BufferState, length: int, data: bytes | memoryview) -> None:
        self._prepare(state, length)
        (logged,) = struct.unpack_from("<i", data)
        log = struct.unpack_from(f"<{max(0, logged)}i", data, 4)
        shapes = [shape.of(length - state.length) for shape in self._layout.growing]
        rest, tensors = memoryview(data)[4 + 4 * len(log) :], []
        for shape in [*shapes, *(() if logged == _NO_SNAPSHOT else self._layout.recurrent)]:
            tensors.append(self._from_bytes(rest[: shape.size], shape))
            rest = rest[shape.size :]
        for tensor, part in zip(state.buffer.tensors, tensors, strict=False):
            tensor[:, :, state.length : length] = part
        state.length = length
        if state.snapshot:
            state.snapshot.set(tensors[len(shapes) :], length - len(log), log)

    def _prepare(self, state: BufferState, length: int) -> None:
        """Before any write, as the state may have been shared since its room was reserved."""
        if not self.reserve(state, length):
            raise MemoryError("a state grew beyond its reserved room")

    def _with_replay(self, span: Span) -> Span:
        """Take the state back to its snapshot."""
        state = span.state
        if not state.length:
            return span
        replay = list(state.snapshot.log[: state.length - state.snapshot.length])
        state.length = state.snapshot.length
        if len(replay) > _LONGEST_REPLAY and 0 < span.num_draft_tokens < len(span.tokens):
            self._run([Span(state, replay, 0)])
            return span
        return span._replace(tokens=replay + span.tokens)

    def _recurrent(self, state: BufferState) -> list[Any]:
        if state.length and state.snapshot:
            return state.snapshot.tensors
        return [self._zeros(shape) for shape in self._layout.recurrent]

    def _advance(self, state: BufferState, length: int, recurrent: list[Any]) -> None:
        state.length = length
        if state.snapshot:
            state.snapshot.set(recurrent, length)
