"""An mlx-lm model as a `Runtime`."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.buffered.layout import Shape, StateLayout
from stoker.runtimes.buffered.runtime import BufferedRuntime, BufferState
from stoker.runtimes.mlx.caches import Batch, Caches

_PADDING_TOKENS = 256  # a batch's longest sequence is at most twice its shortest, plus this
_MAX_UNUSED_LOGITS = 32  # more tokens without logits than this get a separate pass that skips the output head


class MlxRuntime(BufferedRuntime):
    def __init__(
        self, model: Any, template: list[Any], layout: StateLayout, capabilities: Capabilities, can_batch: bool
    ) -> None:
        super().__init__(layout, capabilities)
        self._model = model
        self._template = template
        self._can_batch = can_batch

    def _run(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        ends = np.cumsum([span.logit_rows for span in spans])
        logits = np.empty((ends[-1], self.capabilities.vocab_size), np.float32)
        for group in list(self._groups(spans)):
            states, tokens = [spans[i].state for i in group], [spans[i].tokens for i in group]
            rows = spans[group[0]].logit_rows
            if rows and len(tokens[0]) - rows > _MAX_UNUSED_LOGITS:
                self._forward(states, [own[:-rows] for own in tokens], 0)
                tokens = [own[-rows:] for own in tokens]
            for index, own in zip(group, self._forward(states, tokens, rows), strict=True):
                logits[ends[index] - rows : ends[index]] = own
        return logits

    def import_state(self, state: BufferState, length: int, data: bytes | memoryview) -> None:
        super().import_state(state, length, data)
        mx.eval(state.buffer.tensors)

    def _groups(self, spans: Sequence[Span]) -> Iterator[list[int]]:
        """Yields the indices of spans that can share a forward pass."""
        group: list[int] = []
        for index in sorted(range(len(spans)), key=lambda i: (len(spans[i].tokens), spans[i].state.length)):
            if group and not (self._can_batch and _compatible(spans[group[0]], spans[index])):
                yield group
                group = []
            group.append(index)
        yield group

    def _forward(self, states: list[BufferState], tokens: list[list[int]], rows: int) -> NDArray[np.float32]:
        count = len(tokens[0])
        batch = Batch([state.buffer.tensors for state in states], [state.length for state in states])
        by_layer = zip(*map(self._recurrent, states), strict=True)
        before = (parts[0] if len(parts) == 1 else mx.concatenate(list(parts)) for parts in by_layer)
        caches = Caches(self._template, batch, before)
        logits = self._model(mx.array(tokens), cache=caches.layers)[:, count - rows :, : self.capabilities.vocab_size]
        logits = logits.astype(mx.float32) if rows else mx.zeros(logits.shape)
        after = [t.astype(shape.dtype) for t, shape in zip(caches.recurrent(), self._layout.recurrent, strict=True)]
        snapshots = [[mx.contiguous(tensor[row : row + 1]) for tensor in after] for row in range(len(states))]
        del caches, before, after  # MLX updates an array in place only if nothing else refers to it
        mx.eval(logits, batch.tensors, snapshots)
        for state, snapshot in zip(states, snapshots, strict=True):
            self._advance(state, state.length + count, snapshot)
        return np.asarray(logits)

    def _reallocate(self, tensor: Any, keep: int, shape: Shape) -> Any:
        new = super()._reallocate(tensor, keep, shape)
        mx.eval(new)
        return new

    def _zeros(self, shape: Shape) -> mx.array:
        return mx.zeros(shape.dims, shape.dtype)

    def _to_bytes(self, tensor: mx.array) -> bytes:
        return np.asarray(mx.contiguous(tensor).view(mx.uint8)).tobytes()  # numpy has no bfloat16

    def _from_bytes(self, data: memoryview, shape: Shape) -> mx.array:
        return mx.array(np.frombuffer(data, np.uint8)).view(shape.dtype).reshape(shape.dims)


def _compatible(shortest: Span, other: Span) -> bool:
    alike = len(shortest.tokens) == len(other.tokens) and shortest.logit_rows == other.logit_rows
    return alike and bool(other.state.length <= 2 * shortest.state.length + _PADDING_TOKENS)
