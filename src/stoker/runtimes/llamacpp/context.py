"""A llama.cpp model and context, in Python's terms.

A lane is one of llama.cpp's sequence ids. Its partial state is what its windowed and recurrent layers hold.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.models.formats.gguf.llamacpp import api, start, take_error

BATCH_TOKENS = 512


class Run(NamedTuple):
    lane: int
    start: int
    tokens: list[int]
    logit_rows: int


class Model:
    def __init__(self, file: Path, gpu_layers: int) -> None:
        start()
        take_error()
        settings = api.llama_model_default_params()
        settings.n_gpu_layers = gpu_layers
        self.handle = api.llama_model_load_from_file(os.fsencode(file), settings)
        if not self.handle:
            raise ModelError(f"{file}: llama.cpp cannot load it: {take_error()}")
        weakref.finalize(self, api.llama_model_free, self.handle)
        if api.llama_model_has_encoder(self.handle) or api.llama_model_is_diffusion(self.handle):
            raise ModelError(f"{file} is an encoder or diffusion model; only causal language models can generate")
        self.vocab_size: int = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle))
        self.trained_context: int = api.llama_model_n_ctx_train(self.handle)
        self.window: int = api.llama_model_n_swa(self.handle)
        self.recurrent = bool(api.llama_model_is_recurrent(self.handle) or api.llama_model_is_hybrid(self.handle))


def _close(context: int, batch: Any, _model: Model) -> None:
    """The model must outlive its context."""
    api.llama_free(context)
    api.llama_batch_free(batch)


class Context:
    """All lanes draw on one pool of cells, so copying a prefix moves no data."""

    def __init__(self, model: Model, **given: int) -> None:
        """`given` holds fields of llama_context_params."""
        settings = api.llama_context_default_params()
        usual = {"n_batch": BATCH_TOKENS, "n_ubatch": BATCH_TOKENS, "kv_unified": True, "swa_full": False}
        for name, value in (usual | given).items():
            setattr(settings, name, value)
        self.model = model
        self._handle = api.llama_init_from_model(model.handle, settings)
        if not self._handle:
            raise ModelError(
                f"llama.cpp cannot make a context; check kv_memory, kv_bits and gpu_layers: {take_error()}"
            )
        self._batch = batch = api.llama_batch_init(BATCH_TOKENS, 0, 1)
        weakref.finalize(self, _close, self._handle, batch, model)
        self._memory = api.llama_get_memory(self._handle)
        if not self._memory:
            raise ModelError("the model keeps no state between tokens; only causal language models can generate")
        self.lanes: int = api.llama_n_seq_max(self._handle)
        self.longest_batch: int = api.llama_n_batch(self._handle)
        self.rollback: int = api.llama_n_rs_seq(self._handle)  # tokens that recurrent layers can take back
        self._blank = self.save(0, partial=True)
        self._no_logits = np.zeros((0, model.vocab_size), np.float32)
        for index in range(BATCH_TOKENS):
            batch.n_seq_id[index] = 1
        self._lane_of = [batch.seq_id[index] for index in range(BATCH_TOKENS)]

    def decode(self, runs: Sequence[Run]) -> NDArray[np.float32]:
        """The logits stay llama.cpp's, and are valid until the next call."""
        batch, count, rows = self._batch, 0, 0
        if sum(len(run.tokens) for run in runs) > self.longest_batch:
            raise ValueError(f"a step has more than {self.longest_batch} tokens")
        tokens, positions, wanted, lanes = batch.token, batch.pos, batch.logits, self._lane_of
        for lane, first, own, logit_rows in runs:
            silent, rows = len(own) - logit_rows, rows + logit_rows
            for offset, token in enumerate(own):
                tokens[count], positions[count], wanted[count] = token, first + offset, offset >= silent
                lanes[count][0] = lane
                count += 1
        batch.n_tokens = count
        if status := api.llama_decode(self._handle, batch):
            raise RuntimeError(f"llama_decode gave {status}: {take_error()}")
        if not rows:
            api.llama_synchronize(self._handle)  # steps are timed
            return self._no_logits
        return np.ctypeslib.as_array(api.llama_get_logits(self._handle), (rows, self.model.vocab_size))

    def copy(self, source: int, target: int, first: int, end: int) -> None:
        """The target is left without a recurrent state, since the source's belongs to another length."""
        api.llama_memory_seq_cp(self._memory, source, target, first, end)
        self._drop_recurrent(target)

    def rewind(self, lane: int, length: int) -> None:
        """So that the lane can go on from there."""
        if not api.llama_memory_seq_rm(self._memory, lane, length, -1):
            raise RuntimeError("llama.cpp cannot take back so many tokens")

    def cut(self, lane: int, length: int) -> None:
        """To any length, at the cost of the recurrent state."""
        self._drop_recurrent(lane)
        self.rewind(lane, length)

    def oldest(self, lane: int) -> int:
        """The first position that windowed layers still hold."""
        position: int = api.llama_memory_seq_pos_min(self._memory, lane)
        return position

    def size(self, lane: int, *, partial: bool) -> int:
        size: int = api.llama_state_seq_get_size_ext(self._handle, lane, partial)
        return size

    def save(self, lane: int, *, partial: bool) -> memoryview:
        data = np.empty(self.size(lane, partial=partial), np.uint8)
        if api.llama_state_seq_get_data_ext(self._handle, _address(data), data.size, lane, partial) != data.size:
            raise RuntimeError(f"llama.cpp cannot save a state: {take_error()}")
        return data.data

    def restore(self, lane: int, saved: memoryview, *, partial: bool) -> None:
        data = np.frombuffer(saved, np.uint8)
        if not api.llama_state_seq_set_data_ext(self._handle, _address(data), data.size, lane, partial):
            raise RuntimeError(f"llama.cpp cannot restore a state: {take_error()}")

    def _drop_recurrent(self, lane: int) -> None:
        if self.model.recurrent:
            self.restore(lane, self._blank, partial=True)


def _address(data: NDArray[np.uint8]) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
