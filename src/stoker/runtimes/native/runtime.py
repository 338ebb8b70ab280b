"""A kernel program over a pool of pages, and perhaps slots, as a `Runtime`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import MAX_TENTATIVE, MAX_WINDOWED_SPAN, Program
from stoker.runtimes.base import Capabilities, Span, State
from stoker.runtimes.native.pages import PagePool
from stoker.runtimes.native.slots import SlottedPool

_SMALLEST_PAGE = 1 << 16  # where every layer has a window, pages only count tokens


def page_size(program: Program) -> int:
    return program.page_bytes or _SMALLEST_PAGE


def _pack(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    """All tokens, and the rows that need logits."""
    tokens: list[int] = []
    selected: list[int] = []
    for span in spans:
        tokens += span.tokens
        selected += range(len(tokens) - span.logit_rows, len(tokens))
    return tokens, selected


class NativeRuntime(PagePool):
    def __init__(self, program: Program, logits: int, pages: int, capabilities: Capabilities) -> None:
        super().__init__(pages, page_size(program))
        self._program = program
        self._logits = logits
        self.capabilities = capabilities

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        tokens, selected = _pack(spans)
        sequences = [(len(span.tokens), span.state.length, span.state.table, None, 0, 0) for span in spans]
        logits = self._program.run(self._logits, tokens, sequences, selected, self.memory)
        for span in spans:
            span.state.length += len(span.tokens)
        return logits


class SlottedRuntime(SlottedPool):
    def __init__(
        self, program: Program, logits: int, pages: int, capabilities: Capabilities, predicted: int | None = None
    ) -> None:
        """`predicted` is the buffer with the logits of a multi-token-prediction head."""
        super().__init__(pages, page_size(program), program.slot_bytes)
        self._program = program
        self._logits = logits
        self._predicted = predicted
        self.capabilities = replace(
            capabilities,
            rewinds=False,
            longest_span=MAX_WINDOWED_SPAN,
            longest_draft=MAX_TENTATIVE,
            predicts=predicted is not None,
        )

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        tokens, selected = _pack(spans)
        sequences = []
        for state, own, _, tentative, _ in spans:
            slot, end = state.slot, state.length + len(own)
            settling = slot.final if tentative == len(own) else end - tentative
            sequences.append((len(own), state.length, state.table, slot.memory.data, slot.settled, settling))
            state.length, slot.settled, slot.final = end, settling, settling
        return self._program.run(self._logits, tokens, sequences, selected, self.memory)

    def predict(self, states: Sequence[State], tokens: list[int], ahead: int) -> NDArray[np.float32]:
        assert self._predicted is not None
        # The head has no recurrent layer, so it settles nothing. What it writes lies beyond the state's length.
        sequences = [(1, at := s.length + ahead, s.table, s.slot.memory.data, at, at) for s in states]
        return self._program.run(self._predicted, tokens, sequences, range(len(tokens)), self.memory)
