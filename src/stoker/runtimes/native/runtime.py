"""The native `Runtime`: a compiled graph and a pool of states."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.models.formats.lora import Lora
from stoker.runtimes.base import AdapterWeights, Capabilities, Span, State
from stoker.runtimes.native.backend import Backend, Program, Step, StepSequence
from stoker.runtimes.native.cpu import CpuProgram
from stoker.runtimes.native.kv import BlockPool
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.shared_kv_head import SharedKVHead
from stoker.runtimes.native.vision import VisionModel
from stoker.runtimes.native.weights.lora import pack_lora

_AXES = 3  # of multimodal RoPE


class NativeRuntime:
    def __init__(
        self,
        model: ModelBuilder[Any],
        backend: Backend,
        program: Program,
        pool: BlockPool,
        vision: VisionModel | None,
        capabilities: Capabilities,
        check_pack: Callable[[], None],
    ) -> None:
        self.capabilities = capabilities
        self.pool = pool
        self.sample = backend.sample
        self._model = model
        self._program = program
        self._vision = vision
        self._has_mrope = bool(vision and vision.info.mrope)
        self._check_pack = check_pack
        self._shared_kv_head = None if model.mtp_hidden is None else SharedKVHead(model, program, pool.storage)
        # The pool implements the methods that only manage states.
        self.new_state = pool.new_state
        self.resumable_length = pool.resumable_length
        self.share = pool.share
        self.truncate = pool.truncate
        self.free = pool.free
        self.reserve = pool.reserve
        self.cost = pool.cost
        self.export_state = pool.export_state
        self.import_state = pool.import_state

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        self._run(spans)
        if self._shared_kv_head:
            self._shared_kv_head.after_step(spans)
        return self._program.view(self._model.output)

    def _run(self, spans: Sequence[Span], section: int = 0) -> None:
        tokens: list[int] = []
        logit_rows: list[int] = []
        input_embeds = []
        for span in spans:
            for first, rows, bidirectional in span.input_embeds:
                if not 0 <= first <= len(span.tokens) - len(rows):
                    raise ValueError("input embeddings lie outside their span")
                input_embeds.append((len(tokens) + first, self._widened(rows), bidirectional))
            tokens += span.tokens
            logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
        input_embeds.sort(key=lambda embeds: embeds[0])
        if self._vision:
            for first, rows, _ in input_embeds:
                tokens[first : first + len(rows)] = [self._vision.config.placeholder_token] * len(rows)
        positions = _positions(spans) if self._has_mrope else None
        sequences = [self.pool.advance(span) for span in spans]
        adapters = [span.adapter for span in spans] if any(span.adapter for span in spans) else ()
        step = Step(tokens, sequences, logit_rows, input_embeds, positions, adapters)
        self._program.run(step, self.pool.storage, section)
        self._check_pack()

    def load_adapter(self, lora: Lora) -> AdapterWeights:
        assert isinstance(self._program, CpuProgram)
        return self._program.make_adapter(pack_lora(lora, self._model.graph, self._model.params))

    def can_predict(self, state: State) -> bool:
        return not self._shared_kv_head or self._shared_kv_head.can_predict(state)

    def predict(self, states: Sequence[State], tokens: list[int], ahead: int) -> NDArray[np.float32]:
        if self._shared_kv_head:
            return self._shared_kv_head.predict(states, tokens, ahead)
        assert self._model.mtp_logits is not None
        sequences = []
        for state in states:
            # The MTP head has no recurrent layer, so it commits nothing. It writes only beyond the state's length.
            position = state.length + ahead
            sequences.append(StepSequence(1, position, state.table, state.slot.memory.data, position, position))
        shifted = [[state.length + ahead + state.position_shift] * _AXES for state in states]
        positions = np.array(shifted, np.int32) if self._has_mrope else None
        self._program.run(Step(tokens, sequences, range(len(tokens)), (), positions), self.pool.storage, section=1)
        return self._program.view(self._model.mtp_logits)

    def hidden_states(self) -> NDArray[np.float32]:
        return self._program.read(self._model.hidden)

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        assert self._vision
        return self._vision.encode_tile(tile)

    def _widened(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """A client's embeddings have no deepstack embeddings, so theirs are zero."""
        if rows.shape[1] == self._model.config.hidden_size < self._model.embeds_width:
            return np.pad(rows, [(0, 0), (0, self._model.embeds_width - rows.shape[1])])
        return rows


def _positions(spans: Sequence[Span]) -> NDArray[np.int32] | None:
    """Also notes each state's shift, which an MTP head continues from."""
    for span in spans:
        last = span.state.length + len(span.tokens) - 1
        span.state.position_shift = 0 if span.positions is None else int(span.positions[-1].max()) - last
    if all(span.positions is None for span in spans):
        return None

    def of_text(span: Span) -> NDArray[np.int32]:
        return np.arange(span.state.length, span.state.length + len(span.tokens), dtype=np.int32)[:, None].repeat(
            _AXES, 1
        )

    return np.vstack([of_text(span) if span.positions is None else span.positions for span in spans])
