"""How long requests take, from the moment at which their frontend took them."""

import math
import time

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
