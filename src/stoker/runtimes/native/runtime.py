"""A kernel program over a pool of pages, and perhaps slots, as a `Runtime`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import MAX_DRAFT_TOKENS, MAX_WINDOWED_SPAN, Program
from stoker.runtimes.base import Capabilities, Span, State
from stoker.runtimes.native.kv.blocks import PagePool
from stoker.runtimes.native.kv.slots import SlottedPool
from stoker.runtimes.native.vision import Tower

_SMALLEST_PAGE = 1 << 16  # where every layer has a window, pages only count tokens


def page_size(program: Program) -> int:
    return program.block_bytes or _SMALLEST_PAGE


class Decoder(NamedTuple):
    """A program, and the buffers that hold its results."""

    program: Program
    logits: int
    hidden: int
    predicted: int | None  # the logits of a multi-token-prediction head


_Sequence = tuple[int, int, NDArray[np.int32], NDArray[np.uint8] | None, int, int]


class _Running:
    """What does not depend on how states are kept."""

    memory: NDArray[np.uint8]

    def _adopt(self, decoder: Decoder, tower: Tower | None) -> None:
        self._decoder, self._tower = decoder, tower
        for result in (decoder.logits, decoder.hidden, decoder.predicted):
            if result is not None:
                decoder.program.retain(result)

    def hidden_states(self) -> NDArray[np.float32]:
        return self._decoder.program.retained(self._decoder.hidden)

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        assert self._tower
        return self._tower.encode_tile(tile)

    def _run(self, spans: Sequence[Span], sequences: Sequence[_Sequence]) -> NDArray[np.float32]:
        tokens: list[int] = []
        selected: list[int] = []
        input_embeds = []
        for span in spans:
            for first, rows, bidirectional in span.input_embeds:
                if not 0 <= first <= len(span.tokens) - len(rows):
                    raise ValueError("an insert is outside its span")
                input_embeds.append((len(tokens) + first, rows, bidirectional))
            tokens += span.tokens
            selected += range(len(tokens) - span.logit_rows, len(tokens))
        input_embeds.sort(key=lambda insert: insert[0])
        return self._decoder.program.run(self._decoder.logits, tokens, sequences, selected, self.memory, input_embeds)


class NativeRuntime(PagePool, _Running):
    def __init__(self, decoder: Decoder, tower: Tower | None, pages: int, capabilities: Capabilities) -> None:
        super().__init__(pages, page_size(decoder.program))
        self._adopt(decoder, tower)
        self.capabilities = capabilities

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        logits = self._run(spans, [(len(s.tokens), s.state.length, s.state.table, None, 0, 0) for s in spans])
        for span in spans:
            span.state.length += len(span.tokens)
        return logits


class SlottedRuntime(SlottedPool, _Running):
    def __init__(self, decoder: Decoder, tower: Tower | None, pages: int, capabilities: Capabilities) -> None:
        super().__init__(pages, page_size(decoder.program), decoder.program.slot_bytes)
        self._adopt(decoder, tower)
        self.capabilities = replace(
            capabilities,
            can_truncate=False,
            max_span_tokens=MAX_WINDOWED_SPAN,
            max_draft_tokens=MAX_DRAFT_TOKENS,
            has_mtp=decoder.predicted is not None,
        )

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        sequences = []
        for state, own, _, num_draft_tokens, _ in spans:
            slot, end = state.slot, state.length + len(own)
            settling = slot.final if num_draft_tokens == len(own) else end - num_draft_tokens
            sequences.append((len(own), state.length, state.table, slot.memory.data, slot.settled, settling))
            state.length, slot.settled, slot.final = end, settling, settling
        return self._run(spans, sequences)

    def predict(self, states: Sequence[State], tokens: list[int], ahead: int) -> NDArray[np.float32]:
        program, predicted = self._decoder.program, self._decoder.predicted
        assert predicted is not None
        # The head has no recurrent layer, so it settles nothing. What it writes lies beyond the state's length.
        sequences = [(1, at := s.length + ahead, s.table, s.slot.memory.data, at, at) for s in states]
        return program.run(predicted, tokens, sequences, range(len(tokens)), self.memory)
