"""The requests that an engine owes an answer to, and what a new engine needs to go on with them.

A crash counts against every request that the engine held and that has made no token since. Two make it a suspect, and
suspects are sent one at a time. One is guilty only if the engine had nothing else, or nothing else new: beside others,
it may just have been waiting in the queue.
"""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, cast

from msgspec.structs import replace

from stoker.errors import EngineError
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row, abort_row

log = logging.getLogger(__name__)

_FATAL_CRASHES = 2


class Listener(Protocol):
    """Called on the supervisor's threads."""

    def on_row(self, row: Row) -> None: ...
    def fail(self, error: EngineError) -> None: ...


@dataclass(eq=False)
class _Flight:
    request: GenerateRequest
    listener: Listener
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    sent: bool = False  # to the present engine
    proven: bool = False  # it has made a token there
    cancelled: bool = False
    crashes: int = 0

    def resumption(self) -> GenerateRequest:
        if not self.output:
            return self.request
        request, extras = self.request, dict(self.request.sampling_params.custom_params or {})
        extras |= {"resumed": extras.get("resumed", 0) + len(self.output), "start_by": None}
        return replace(
            request,
            input_ids=[*(request.input_ids or ()), *self.output],
            sampling_params=replace(request.sampling_params, custom_params=extras),
            logprob_start_len=-1,  # the prompt's scores came with the first token
        )


class Flights:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._flights: dict[str, _Flight] = {}
        self._lock = threading.Lock()
        self.refusal: str | None = None  # why no request is taken at present

    def __len__(self) -> int:
        return len(self._flights)

    def add(self, requests: Sequence[GenerateRequest], listener: Listener) -> None:
        """The choices of one request come in together, if there is room for any."""
        with self._lock:
            if self.refusal:
                raise EngineError(self.refusal, code="engine_unavailable")
            if self._limit is not None and len(self._flights) >= self._limit:
                raise EngineError("The server has too many requests waiting; try again shortly", code="overloaded")
            self._flights |= {cast(str, request.rid): _Flight(request, listener) for request in requests}

    def take_unsent(self) -> list[GenerateRequest]:
        with self._lock:
            flights = list(self._flights.values())
            due = [flight for flight in flights if flight.crashes >= _FATAL_CRASHES][:1] or flights
            due = [flight for flight in due if not flight.sent]
            for flight in due:
                flight.sent = True
        return [flight.resumption() for flight in due]

    def cancel(self, rids: list[str]) -> list[str]:
        """Those that the engine does not hold end here. It has to be told of the others, which are returned."""
        held = []
        for rid in rids:
            if flight := self._flights.get(rid):
                flight.cancelled = True
                if flight.sent:
                    held.append(rid)
                else:
                    self.deliver(abort_row(rid, "cancelled"))
        return held

    def deliver(self, row: Row) -> bool:
        """True if this clears a suspect, so that more can be sent."""
        with self._lock:
            flight = self._flights.pop(row.rid, None) if row.finish_reason else self._flights.get(row.rid)
        if flight is None:
            return False
        suspect = flight.crashes >= _FATAL_CRASHES
        # Finding its own work again is no cache hit.
        row.cached_tokens = flight.cached_tokens = flight.cached_tokens if flight.output else row.cached_tokens
        if row.token_ids or row.finish_reason:
            flight.output += row.token_ids
            flight.proven, flight.crashes = True, 0
        try:
            flight.listener.on_row(row)
        except Exception:  # one request's fault must not end the others
            log.exception("Could not decode the engine's output")
            flight.listener.fail(EngineError("The engine's output could not be decoded"))
        return suspect and not flight.crashes

    def note_crash(self) -> None:
        with self._lock:
            held = {rid: flight for rid, flight in self._flights.items() if flight.sent}
            unproven = [rid for rid, flight in held.items() if not flight.proven]
            for flight in held.values():
                flight.sent, flight.proven, flight.crashes = False, False, flight.crashes + 1
            culprit = None
            if len(unproven) == 1 and held[unproven[0]].crashes >= _FATAL_CRASHES + (len(held) > 1):
                culprit = self._flights.pop(unproven[0])
                for flight in self._flights.values():
                    flight.crashes = 0  # or the whole queue would go one at a time, ahead of every new request
        if culprit:
            log.error("Dropped a request that keeps crashing the engine")
            culprit.listener.fail(EngineError("This request keeps crashing the engine", code="engine_crashed"))
        self.cancel([rid for rid, flight in held.items() if flight.cancelled])

    def fail_all(self, reason: str) -> None:
        """New ones are refused too, until `refusal` is cleared."""
        with self._lock:
            self.refusal, flights, self._flights = reason, self._flights, {}
        for listener in {flight.listener for flight in flights.values()}:
            listener.fail(EngineError(reason, code="engine_unavailable"))
