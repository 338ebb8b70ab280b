"""Drives an engine for one frontend: it takes requests, steps, pauses and sends outputs."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from stoker.engine.base import ABORTED, EngineBase
from stoker.errors import RequestError
from stoker.protocol.engine import EngineState, Forget, Load
from stoker.protocol.output import EngineOutput, aborted
from stoker.protocol.request import EngineRequest, GenerationRequest

log = logging.getLogger(__name__)

_BLOCKED_POLL_MS = 2
COALESCE_SECONDS = 1 / 30  # At this rate, text still flows smoothly.


class EngineLoop:
    def __init__(self, engine: EngineBase[Any], index: int, send: Callable[[list[EngineOutput], Load], None]) -> None:
        self._engine = engine
        self._index = index
        self._send = send
        self._latencies = LatencyStats()
        self._coalescer = OutputCoalescer(self._send_batch)
        self._immediate: list[EngineOutput] = []  # Messages cause these outputs, which precede the next step.
        self.paused = False
        self._draining: list[Callable[[bool], None]] = []  # These pauses wait for the live requests to end.
        self._held: list[EngineRequest] = []  # These requests arrived during a pause.

    @property
    def wait_ms(self) -> int | None:
        """How long the caller may wait for a message before the next step. None means for ever."""
        if self._engine.idle or self._frozen:
            return None
        return _BLOCKED_POLL_MS if self._engine.blocked else 0

    @property
    def _frozen(self) -> bool:
        return self.paused and not self._draining

    def step(self) -> None:
        if not self._frozen:
            started = time.perf_counter()
            outputs = self._engine.step()
            self._coalescer.add(outputs, time.perf_counter() - started)
        if self._engine.idle:
            self._end_draining(success=True)

    def add(self, request: EngineRequest) -> None:
        if self.paused:
            self._held.append(request)
            return
        self._latencies.start(request)
        self._coalescer.register(request)
        try:
            self._immediate += self._engine.add(request)
        except Exception:  # One request's fault must not end the others.
            log.exception("Could not take a request")
            self._engine.abort([request.rid])
            self._immediate.append(aborted(request.rid, "the engine could not take this request"))

    def refuse(self, rid: str, error: RequestError) -> None:
        self._immediate += self._engine.refuse(rid, error)

    def abort(self, rids: list[str]) -> None:
        self._immediate += [aborted(request.rid, ABORTED) for request in self._held if request.rid in rids]
        self._held = [request for request in self._held if request.rid not in rids]
        self._immediate += self._engine.abort(rids)

    def state(self) -> EngineState:
        return self._latencies.added_to(self._engine.state())

    def forget(self, what: Forget) -> None:
        self._engine.forget(what)

    def drop_adapter(self, digest: str) -> None:
        self._engine.drop_adapter(digest)

    def flush_cache(self) -> bool:
        """Returns False, and does nothing, while requests are live."""
        if self._engine.idle:
            self._engine.flush()
        return self._engine.idle

    def pause(self, mode: str, done: Callable[[bool], None]) -> None:
        """The mode "abort" cancels live requests, "wait" calls `done` only when they end, and "keep" freezes them."""
        self.paused = True
        if mode == "wait":
            self._draining.append(done)
            return
        if mode == "abort":
            self._immediate += self._engine.abort(list(self._engine.live))
        self._end_draining(success=self._engine.idle)
        done(True)

    def resume(self) -> None:
        self._end_draining(success=False)
        self.paused = False
        while self._held:
            self.add(self._held.pop(0))

    def send_immediate_outputs(self) -> None:
        self._coalescer.send(self._immediate)
        self._immediate = []

    def _end_draining(self, *, success: bool) -> None:
        while self._draining:
            self._draining.pop(0)(success)

    def _send_batch(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            self._latencies.observe(output)
        self._send(outputs, self._engine.load(self._index))


class OutputCoalescer:
    """Joins the outputs of quick steps, because each batch wakes the frontend, which takes a core from the model.

    A step with a request's first token or its final output is sent at once.
    """

    def __init__(self, send: Callable[[list[EngineOutput]], None]) -> None:
        self._send = send
        self._with_interval: set[str] = set()  # Requests with a `stream_interval` are never delayed.
        self._streaming: set[str] = set()  # These other requests have sent their first token.
        self._pending: dict[str, EngineOutput] = {}
        self._pending_seconds = 0.0

    def register(self, request: EngineRequest) -> None:
        if isinstance(request, GenerationRequest) and request.stream_interval:
            self._with_interval.add(request.rid)

    def add(self, outputs: list[EngineOutput], step_seconds: float) -> None:
        """Holds a step's outputs back if one more step of this length would end within `COALESCE_SECONDS`."""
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
        is_first = output.token_ids and output.rid not in self._had_token
        if not (is_first or output.finish_reason) or output.rid not in self._created:
            return
        seconds = max(0, time.time() - self._created[output.rid])
        if is_first:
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
