"""The engine of a model that turns each input into a vector."""

import time
from collections import Counter
from typing import NamedTuple

import numpy as np

from stoker.engine.base import EngineBase
from stoker.engine.scheduling.sequence import AGING_SECONDS
from stoker.engine.serving.refusals import require, require_absent
from stoker.engine.serving.validation import check_input, read_extras
from stoker.errors import RequestError
from stoker.protocol.request import PRIORITIES
from stoker.runtimes.base import Pooler, PoolInput
from stoker.wire.control import EngineState
from stoker.wire.messages import ERROR_NUMERICAL, GenerateRequest
from stoker.wire.rows import Load, Row, abort_row
from stoker.wire.tensors import Tensor

STEP_TOKENS = 1024
_UNSERVED = (
    "return_logprob", "input_embeds", "session_params", "custom_logit_processor", "return_hidden_states",
    "bootstrap_room", "multimodal_inputs",
)  # fmt: skip


class _Input(NamedTuple):
    due: float  # each class waits so much longer than the one above it, and no more
    rid: str
    priority: str
    content: PoolInput
    group: float  # its `created_time`, which the texts of one client's request share


class PoolingEngine(EngineBase[_Input]):
    """A request's only row is its final one."""

    def __init__(self, pooler: Pooler) -> None:
        super().__init__()
        self._pooler = pooler
        self._computed = 0
        self._small_first = False

    def _take(self, rid: str, request: GenerateRequest) -> list[Row]:
        extras, tokens = read_extras(request.sampling_params), request.input_ids or []
        if not extras.pool:
            message = f"This model is made to {self._pooler.task} text, and cannot generate any"
            raise RequestError(message, param="custom_params.pool", code="unsupported_parameter")
        require_absent(request, _UNSERVED, where=" by a model that pools")
        check_input(request, tokens, self._pooler.capabilities)
        require(extras.second_segment < len(tokens), "custom_params.second_segment", "must be within the input")
        due = time.monotonic() + AGING_SECONDS * PRIORITIES.index(extras.priority)
        self.live[rid] = _Input(
            due, rid, extras.priority, PoolInput(tokens, extras.second_segment), request.created_time
        )
        return []

    def _cancel(self, task: _Input) -> Row:
        return abort_row(self.live.pop(task.rid).rid, "aborted by the frontend")

    def step(self) -> list[Row]:
        batch: list[_Input] = []
        room = STEP_TOKENS
        for task in self._in_order():
            if batch and len(task.content.tokens) > room:
                break
            batch.append(self.live.pop(task.rid))
            room -= len(task.content.tokens)
        self._computed += STEP_TOKENS - room
        vectors = self._pooler.pool([task.content for task in batch]) if batch else ()
        return [
            Row(
                rid=task.rid,
                finish_reason="stop",
                finish_details={"type": "stop", "vector": Tensor.of(vector)},
                prompt_tokens=len(task.content.tokens),
            )
            if np.isfinite(vector).all()
            else abort_row(task.rid, "the model's vector is not finite", err_type=ERROR_NUMERICAL)
            for task, vector in zip(batch, vectors, strict=True)
        ]

    def _in_order(self) -> list[_Input]:
        """Within a class, every other step lets small requests overtake. So a query never waits for a corpus."""
        tasks = sorted(self.live.values())
        self._small_first = not self._small_first
        if tasks and self._small_first:
            sizes, leading = Counter(task.group for task in tasks), tasks[0].priority
            tasks.sort(key=lambda task: sizes[task.group] if task.priority == leading else len(self.live) + 1)
        return tasks

    def load(self, engine_index: int) -> Load:
        return Load(engine_index=engine_index, num_waiting=len(self.live))

    def state(self) -> EngineState:
        waiting = {str(name): sum(task.priority == name for task in self.live.values()) for name in PRIORITIES}
        return EngineState(running=dict.fromkeys(PRIORITIES, 0), waiting=waiting, computed_tokens=self._computed)
