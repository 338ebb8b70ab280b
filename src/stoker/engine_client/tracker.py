"""The requests that the engines owe an answer to, and what another engine needs to go on with them.

A crash counts against every request that the engine held and that has made no token since. Two make it a suspect, and
suspects are sent one at a time. One is guilty only if the engine had nothing else, or nothing else new: beside others,
it may just have been waiting in the queue.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, cast

from msgspec.structs import replace

from stoker.errors import EngineError
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row, abort_row

log = logging.getLogger(__name__)

_FATAL_CRASHES = 2
_MOST_EXCUSES = 3
_FULL_BYTES = 1 << 30


class Listener(Protocol):
    """Called on the supervisor's threads, one at a time."""

    def on_row(self, row: Row) -> None: ...
    def fail(self, error: EngineError) -> None: ...


@dataclass(eq=False)
class InflightRequest:
    rid: str
    request: GenerateRequest
    listener: Listener
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    engine: Hashable = None  # the one that holds it
    answered: bool = False  # that engine has sent a row for it
    proven: bool = False  # it has made a token there
    cancelled: bool = False
    crashes: int = 0
    excuses: int = 0
    last_crash: float = 0.0

    @property
    def resumed(self) -> int:
        """The tokens of this reply so far, also those that the request came with."""
        given = (self.request.sampling_params.custom_params or {}).get("resumed")
        return (given if isinstance(given, int) else 0) + len(self.output)  # the engine refuses any other type

    @cached_property
    def place(self) -> int:
        """In the queue. The texts of one request for vectors share theirs."""
        return id(self.listener if (self.request.sampling_params.custom_params or {}).get("pool") else self)

    @cached_property
    def size(self) -> int:
        """About how many bytes its input takes here."""
        media = self.request.multimodal_inputs
        tiles = sum(len(item.feature.data) for item in (media.mm_items if media else ()) if item.feature)
        return 4096 + 40 * len(self.request.input_ids or ()) + tiles

    def resumption(self) -> GenerateRequest:
        request = self.request
        if not self.output:
            return request
        extras = (request.sampling_params.custom_params or {}) | {"resumed": self.resumed, "start_by": None}
        return replace(
            request,
            input_ids=[*(request.input_ids or ()), *self.output],
            input_ids_unpadded=request.input_ids_unpadded and [*request.input_ids_unpadded, *self.output],
            sampling_params=replace(request.sampling_params, custom_params=extras),
            # The prompt's own scores came with the first token, but those of chosen ids come with the last.
            logprob_start_len=request.logprob_start_len if request.token_ids_logprob else -1,
        )


class RequestTracker:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.refusal: str | None = None  # why no request is taken at present
        self._flights: dict[str, InflightRequest] = {}
        self._lock = threading.Lock()
        self._listening = threading.RLock()  # the choices of one listener can be on several engines

    def __len__(self) -> int:
        return len(self._flights)

    def __contains__(self, rid: str) -> bool:
        return rid in self._flights

    def loads(self) -> Counter[Hashable]:
        """How many each engine holds."""
        with self._lock:
            return Counter(flight.engine for flight in self._flights.values())

    def add(self, requests: Sequence[GenerateRequest], listener: Listener) -> None:
        """The choices of one request come in together, if there is room for any."""
        flights = [InflightRequest(cast(str, request.rid), request, listener) for request in requests]
        with self._lock:
            if self.refusal:
                raise EngineError(self.refusal, code="engine_unavailable")
            if self.limit is not None and self._is_full(self.limit):
                raise EngineError("The server has too many requests waiting; try again shortly", code="overloaded")
            self._flights |= {flight.rid: flight for flight in flights}

    def unsent(self) -> list[InflightRequest]:
        """Those to send now. The sender sets their `engine`."""
        with self._lock:
            flights = list(self._flights.values())
        due = [flight for flight in flights if flight.crashes >= _FATAL_CRASHES][:1] or flights
        return [flight for flight in due if flight.engine is None]

    def cancel(self, rids: list[str]) -> list[InflightRequest]:
        """Those that no engine holds end here. The engines have to be told of the others, which are returned."""
        held = []
        for rid in rids:
            if flight := self._flights.get(rid):
                flight.cancelled = True
                if flight.engine is None:
                    self.deliver(abort_row(rid, "cancelled"), None)
                else:
                    held.append(flight)
        return held

    def held(self, rid: str, engine: Hashable) -> InflightRequest | None:
        flight = self._flights.get(rid)
        return flight if flight and flight.engine is engine else None

    def deliver(self, row: Row, engine: Hashable) -> bool:
        """True if this clears a suspect, so that more can be sent. A row counts only from the engine that holds it."""
        with self._listening:
            if (flight := self.held(row.rid, engine)) is None:
                return False
            if row.completion_tokens > flight.resumed + len(row.token_ids):
                row = abort_row(row.rid, "Some of the engine's output was lost")
            if row.finish_reason:
                with self._lock:
                    self._flights.pop(row.rid, None)
            suspect, flight.answered = flight.crashes >= _FATAL_CRASHES, True
            # Finding its own work again is no cache hit.
            row.cached_tokens = flight.cached_tokens = flight.cached_tokens if flight.output else row.cached_tokens
            if row.token_ids or row.finish_reason:
                flight.output += row.token_ids
                flight.proven, flight.crashes, flight.excuses = True, 0, 0
            try:
                flight.listener.on_row(row)
            except Exception:  # one request's fault must not end the others
                log.exception("Could not decode the engine's output")
                flight.listener.fail(EngineError("The engine's output could not be decoded"))
            return suspect and not flight.crashes

    def note_crash(self, engine: Hashable, joined: float) -> None:
        """`joined` is when that engine came, on the monotonic clock."""
        with self._lock:
            held = [flight for flight in self._flights.values() if flight.engine is engine]
            unproven = [flight for flight in held if not flight.proven]
            for flight in held:
                # Where several die together, a request is passed to some that are not yet known to be dead.
                excused = not flight.answered and joined < flight.last_crash and flight.excuses < _MOST_EXCUSES
                flight.excuses, flight.crashes = flight.excuses + excused, flight.crashes + (not excused)
                flight.engine, flight.answered, flight.proven, flight.last_crash = None, False, False, time.monotonic()
            culprit = None
            if len(unproven) == 1 and unproven[0].crashes >= _FATAL_CRASHES + (len(held) > 1):
                culprit = self._flights.pop(unproven[0].rid)
                for flight in self._flights.values():
                    flight.crashes = 0  # or the whole queue would go one at a time, ahead of every new request
        if culprit:
            log.error("Dropped a request that keeps crashing the engine")
            with self._listening:
                culprit.listener.fail(EngineError("This request keeps crashing the engine", code="engine_crashed"))
        self.cancel([flight.rid for flight in held if flight.cancelled])

    def fail_all(self, reason: str) -> None:
        """New ones are refused too, until `refusal` is cleared."""
        with self._listening:
            with self._lock:
                self.refusal, flights, self._flights = reason, self._flights, {}
            for listener in {flight.listener for flight in flights.values()}:
                listener.fail(EngineError(reason, code="engine_unavailable"))

    def _is_full(self, places: int) -> bool:
        flights = self._flights.values()
        return len({one.place for one in flights}) >= places or sum(one.size for one in flights) >= _FULL_BYTES
