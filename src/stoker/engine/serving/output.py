"""Rows on their way out. Each batch wakes the frontend and its clients, who then take a core from the model."""

import math
import time
from collections.abc import Callable

from stoker.wire.control import EngineState
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row


class Latencies:
    def __init__(self) -> None:
        self._created: dict[str, float] = {}
        self._answered: set[str] = set()
        self._totals = EngineState()

    def start(self, request: GenerateRequest) -> None:
        if isinstance(request.rid, str) and 0 < request.created_time < math.inf:
            self._created[request.rid] = request.created_time

    def observe(self, row: Row) -> None:
        if row.rid not in self._created:
            return
        seconds = max(0, time.time() - self._created[row.rid])
        if row.token_ids and row.rid not in self._answered:
            self._answered.add(row.rid)
            self._totals.first_tokens += 1
            self._totals.first_token_seconds += seconds
        if row.finish_reason:
            del self._created[row.rid]
            self._answered.discard(row.rid)
            self._totals.finished_requests += 1
            self._totals.request_seconds += seconds

    def added_to(self, state: EngineState) -> EngineState:
        for name in ("first_tokens", "first_token_seconds", "finished_requests", "request_seconds"):
            setattr(state, name, getattr(self._totals, name))
        return state


GATHER_SECONDS = 1 / 30  # text still flows smoothly


class OutputCoalescer:
    """Joins the rows of quick steps. A step with a request's first token or its end goes out at once."""

    def __init__(self, send: Callable[[list[Row]], None]) -> None:
        self._send = send
        self._own_pace: set[str] = set()  # requests that name a `stream_interval`
        self._streaming: set[str] = set()  # the others, after their first token
        self._gathered: dict[str, Row] = {}
        self._seconds = 0.0  # of the steps that they came from

    def expect(self, request: GenerateRequest) -> None:
        if isinstance(request.rid, str) and request.sampling_params.stream_interval:
            self._own_pace.add(request.rid)

    def gather(self, rows: list[Row], step_seconds: float) -> None:
        """Keep a step's rows, if another such step would end in time."""
        if not rows or any(row.finish_reason or row.rid not in self._streaming for row in rows):
            self.send(rows)
            return
        for row in rows:
            if earlier := self._gathered.get(row.rid):
                for column in ("token_ids", "logprobs", "logprob_ids", "top_logprobs", "top_ids"):
                    setattr(row, column, getattr(earlier, column) + getattr(row, column))
            self._gathered[row.rid] = row
        self._seconds += step_seconds
        if self._seconds + step_seconds > GATHER_SECONDS:
            self._flush()

    def send(self, rows: list[Row]) -> None:
        """At once, after what has been gathered."""
        self._flush()
        for row in rows:
            if row.finish_reason:
                self._own_pace.discard(row.rid)
                self._streaming.discard(row.rid)
            elif row.token_ids and row.rid not in self._own_pace:
                self._streaming.add(row.rid)
        if rows:
            self._send(rows)

    def _flush(self) -> None:
        if self._gathered:
            self._send(list(self._gathered.values()))
            self._gathered, self._seconds = {}, 0.0
