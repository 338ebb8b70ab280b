"""Outputs on their way to the frontend: coalescing them, and measuring their latency."""

import math
import time
from collections.abc import Callable

from stoker.protocol.engine import EngineState
from stoker.protocol.output import EngineOutput
from stoker.protocol.request import EngineRequest, GenerationRequest

COALESCE_SECONDS = 1 / 30  # At this rate, text still flows smoothly.


class OutputCoalescer:
    """Joins the outputs of quick steps, because each batch wakes the frontend, which takes a core from the model.

    A step with a request's first token or its final output is sent at once.
    """

    def __init__(self, send: Callable[[list[EngineOutput]], None]) -> None:
        self._send = send
        self._with_interval: set[str] = set()  # Requests with a `stream_interval` are never delayed.
        self._streaming: set[str] = set()  # The others are here after their first token.
        self._pending: dict[str, EngineOutput] = {}
        self._pending_seconds = 0.0

    def expect(self, request: EngineRequest) -> None:
        if isinstance(request, GenerationRequest) and request.stream_interval:
            self._with_interval.add(request.rid)

    def add(self, outputs: list[EngineOutput], step_seconds: float) -> None:
        """Holds a step's outputs back if another such step would end in time."""
        if not outputs or any(output.finish_reason or output.rid not in self._streaming for output in outputs):
            self.send(outputs)
            return
        for output in outputs:
            if earlier := self._pending.get(output.rid):
                output.token_ids = earlier.token_ids + output.token_ids
                output.scores = earlier.scores + output.scores
            self._pending[output.rid] = output
        self._pending_seconds += step_seconds
        if self._pending_seconds + step_seconds > COALESCE_SECONDS:
            self._flush()

    def send(self, outputs: list[EngineOutput]) -> None:
        """Sends what is pending, and then these outputs."""
        self._flush()
        for output in outputs:
            if output.finish_reason:
                self._with_interval.discard(output.rid)
                self._streaming.discard(output.rid)
            elif output.token_ids and output.rid not in self._with_interval:
                self._streaming.add(output.rid)
        if outputs:
            self._send(outputs)

    def _flush(self) -> None:
        if self._pending:
            self._send(list(self._pending.values()))
            self._pending = {}
            self._pending_seconds = 0.0


class LatencyStats:
    """Sums the time from each request's `created_time` to its first token and to its final output."""

    def __init__(self) -> None:
        self._created: dict[str, float] = {}
        self._had_token: set[str] = set()
        self._totals = EngineState()

    def start(self, request: EngineRequest) -> None:
        if 0 < request.created_time < math.inf:
            self._created[request.rid] = request.created_time

    def observe(self, output: EngineOutput) -> None:
        if output.rid not in self._created:
            return
        seconds = max(0, time.time() - self._created[output.rid])
        if output.token_ids and output.rid not in self._had_token:
            self._had_token.add(output.rid)
            self._totals.first_tokens += 1
            self._totals.first_token_seconds += seconds
        if output.finish_reason:
            del self._created[output.rid]
            self._had_token.discard(output.rid)
            self._totals.finished_requests += 1
            self._totals.request_seconds += seconds

    def added_to(self, state: EngineState) -> EngineState:
        for name in ("first_tokens", "first_token_seconds", "finished_requests", "request_seconds"):
            setattr(state, name, getattr(self._totals, name))
        return state
