"""Runs an MTP head that reads the model's keys and values and stores none, as Gemma 4's assistant does.

The head takes the previous hidden state as an input embedding, so the model's own graph and cache stay as they are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.graph.operations import Floats
from stoker.runtimes.base import Span
from stoker.runtimes.native.backend import KVStorage, Program, Step, StepSequence
from stoker.runtimes.native.kv import SequenceState
from stoker.runtimes.native.layers.builder import ModelBuilder


class SharedKVHead:
    def __init__(self, model: ModelBuilder[Any], program: Program, storage: KVStorage) -> None:
        assert model.mtp_logits is not None
        assert model.mtp_hidden is not None
        self._model_hidden, self._hidden, self._logits = model.hidden, model.mtp_hidden, model.mtp_logits
        self._program = program
        self._storage = storage

    def after_step(self, spans: Sequence[Span]) -> None:
        """Keeps the hidden state of each token that may be its sequence's last once drafts are rejected."""
        hidden, end = self._program.read(self._model_hidden), 0
        for span in spans:
            end += span.logit_rows
            backwards = range(1, min(span.logit_rows, span.num_draft_tokens + 1) + 1)
            span.state.hidden = {span.state.length - back: hidden[end - back].copy() for back in backwards}

    def can_predict(self, state: SequenceState) -> bool:
        return state.length - 1 in state.hidden

    def predict(self, states: Sequence[SequenceState], tokens: list[int], ahead: int) -> Floats:
        """Every draft token sees the keys that its state's last token saw, and has the position after that token."""
        sequences, inputs = [], []
        for row, state in enumerate(states):
            last = state.length - 1
            sequences.append(StepSequence(1, last, state.table, state.slot and state.slot.memory.data, last, last))
            inputs.append((row, state.hidden[last + ahead][None], False))
        positions = np.array([[state.length] for state in states], np.int32)
        self._program.run(Step(tokens, sequences, (), inputs, positions), self._storage, section=1)
        for state, hidden in zip(states, self._program.read(self._hidden), strict=True):
            state.hidden[state.length + ahead] = hidden.copy()
        return self._program.view(self._logits)
