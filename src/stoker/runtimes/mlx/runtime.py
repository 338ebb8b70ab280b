"""An mlx-lm model as a `Runtime`. In each forward pass, its layers get views of the KV buffers as their caches."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.buffered import BufferedRuntime, BufferState, Shape, StateLayout

_PADDING_TOKENS = 256  # a batch's longest sequence is at most twice its shortest, plus this
_MAX_UNUSED_LOGITS = 32  # more tokens without logits than this get a separate pass that skips the output head


class Batch:
    """Sequences that each append the same number of tokens. Shorter ones are left-padded, as in mlx-lm."""

    def __init__(self, tensors: list[list[Any]], lengths: list[int]) -> None:
        self.tensors = tensors
        self.lengths = lengths
        self.longest = max(lengths)
        self.offset = lengths[0] if len(lengths) == 1 else mx.array(lengths)


class AttentionView:
    """One layer's KV. A sliding-window layer keeps all of it so that it can truncate, but reads only its window."""

    def __init__(self, batch: Batch, index: int, window: int | None) -> None:
        self._batch = batch
        self._index = index
        self._window = window
        self._past = min(batch.longest, window - 1) if window else batch.longest  # earlier positions to read
        self.offset = batch.offset
        self.keys: Any = None
        self.values: Any = None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.keys, self.values = self._append(self._index, keys), self._append(self._index + 1, values)
        self.offset = self.offset + keys.shape[2]
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys, self.values

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Any:
        batch, past = self._batch, self._past
        window = window_size or self._window
        if len(batch.lengths) > 1:
            padding = mx.array([max(0, past - length) for length in batch.lengths])
            return create_causal_mask(count, past, window, left_padding=padding)
        if (window and past + count > window) or (return_array and count > 1):
            return create_causal_mask(count, past, window)
        return "causal" if count > 1 else None

    def _append(self, index: int, new: mx.array) -> mx.array:
        batch, past = self._batch, self._past
        rows = []
        for row, (tensors, length) in enumerate(zip(batch.tensors, batch.lengths, strict=True)):
            if tensors[index] is None:  # only while probing the shapes
                tensors[index] = new
            end = length + new.shape[2]
            tensors[index][:, :, length:end] = new if len(batch.lengths) == 1 else new[row : row + 1]
            visible = tensors[index][:, :, max(0, length - past) : end]
            rows.append(mx.pad(visible, [(0, 0), (0, 0), (past - length, 0), (0, 0)]) if past > length else visible)
        return rows[0] if len(rows) == 1 else mx.concatenate(rows)


class Caches:
    """All layers' caches, structured like `template`, the model's own prompt cache."""

    def __init__(self, template: list[Any], batch: Batch, recurrent: Iterator[Any]) -> None:
        self.attention: list[AttentionView] = []
        self._arrays: list[Any] = []
        self._batch = batch
        self._recurrent = recurrent
        self.layers = [self._view(cache) for cache in template]

    def recurrent(self) -> list[Any]:
        return [tensor for arrays in self._arrays for tensor in arrays.cache]

    def _view(self, cache: Any) -> Any:
        kind = type(cache)
        if kind is CacheList:
            return type(cache)(*map(self._view, cache.caches))
        if kind is ArraysCache:
            arrays = ArraysCache(len(cache.cache))
            arrays.cache = [next(self._recurrent) for _ in cache.cache]
            self._arrays.append(arrays)
            return arrays
        if kind is KVCache or (kind is RotatingKVCache and not cache.keep):
            window = cache.max_size if kind is RotatingKVCache else None
            self.attention.append(AttentionView(self._batch, 2 * len(self.attention), window))
            return self.attention[-1]
        raise ModelError(f"its layers keep their state in a {kind.__name__}, which the mlx runtime does not support")


class MlxRuntime(BufferedRuntime):
    def __init__(
        self,
        model: Any,
        template: list[Any],
        layout: StateLayout,
        capabilities: Capabilities,
        can_batch: bool,
        threads: int,
    ) -> None:
        super().__init__(layout, capabilities, threads)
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
