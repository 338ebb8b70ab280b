"""Presents a batch's KV buffers to mlx-lm's layers as their caches, for one forward pass."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache

from stoker.errors import ModelError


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
            seen = tensors[index][:, :, max(0, length - past) : end]
            rows.append(mx.pad(seen, [(0, 0), (0, 0), (past - length, 0), (0, 0)]) if past > length else seen)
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
