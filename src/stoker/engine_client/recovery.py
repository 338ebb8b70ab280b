"""Tracks the requests in flight with their output so far, and resumes them after an engine crashes.

A crash adds one to the count of every request on that engine, and a token resets the count. A request with two crashes
is quarantined, and quarantined requests are sent one at a time. A request is dropped as poison only if it was the only
one there without a token, since it may otherwise just have been waiting in the queue.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import xxhash
from msgspec.structs import replace

from stoker.engine_client.compat import infer_stop_token
from stoker.engine_client.registry import EngineHandle, Loads
from stoker.errors import EngineError
from stoker.protocol.output import EngineOutput, aborted
from stoker.protocol.request import EngineRequest, GenerationRequest, PoolingRequest

log = logging.getLogger(__name__)

_QUARANTINE_CRASHES = 2
_MAX_UNCOUNTED_CRASHES = 3
_MAX_QUEUE_BYTES = 1 << 30


class OutputConsumer(Protocol):
    """The tracker calls these under its lock, so the supervisor puts an `OutputQueue` between them."""

    def on_output(self, output: EngineOutput) -> None: ...
    def fail(self, error: EngineError) -> None: ...


@dataclass(eq=False)
class InflightRequest:
    request: EngineRequest
    consumer: OutputConsumer
    new_ids: list[int] = field(default_factory=list)  # the output since it was submitted
    cached_tokens: int = 0
    engine: EngineHandle | None = None
    weights: str = ""  # the digest of those that began the reply, if their engine reported one
    fingerprint: str = ""  # that of the first exact engine that answered it
    acknowledged: bool = False  # Its current engine has sent an output for it.
    progressed: bool = False  # Its current engine has sent a token for it.
    cancelled: bool = False
    crashes: int = 0
    uncounted_crashes: int = 0  # those of engines that were probably dead before they got it
    last_crash: float = 0.0

    @property
    def rid(self) -> str:
        return self.request.rid

    @property
    def quarantined(self) -> bool:
        return self.crashes >= _QUARANTINE_CRASHES

    @property
    def completion_tokens(self) -> int:
        return len(self.new_ids) + (len(self.request.output_ids) if isinstance(self.request, GenerationRequest) else 0)

    @cached_property
    def queue_key(self) -> int:
        """The inputs of one pooling call share a key, so they count once towards the queue's limit."""
        return id(self.consumer if isinstance(self.request, PoolingRequest) else self)

    @cached_property
    def size(self) -> int:
        """Roughly the bytes that the request takes in this process."""
        request = self.request
        media = (
            [request.audio, *(one.pixels for one in request.images)] if isinstance(request, GenerationRequest) else []
        )
        return 4096 + 40 * len(request.prompt_ids) + sum(array.nbytes for array in media if array is not None)

    def resumed_request(self) -> EngineRequest:
        """Returns the request with its output so far, from which any engine continues with the same bits."""
        request = self.request
        if not self.new_ids or not isinstance(request, GenerationRequest):
            return request
        logprobs = request.logprobs
        # The prompt's logprobs came with the first token, but those of fixed ids come only with the final output.
        if logprobs and not logprobs.token_ids:
            logprobs = logprobs._replace(prompt_start=-1)
        return replace(request, output_ids=request.output_ids + self.new_ids, start_by=None, logprobs=logprobs)


class RequestTracker:
    def __init__(self, wake_sender: Callable[[], None], *, keep_finished: bool = False) -> None:
        self.limit: int | None = None
        self.unavailable_reason: str | None = None  # While this is set, every new request fails.
        self.finished: deque[InflightRequest] = deque()  # With `keep_finished`, the dispatcher takes these.
        self._keep_finished = keep_finished
        self._wake_sender = wake_sender
        self._inflight: dict[str, InflightRequest] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._inflight)

    def __contains__(self, rid: str) -> bool:
        return rid in self._inflight

    def loads(self) -> Loads:
        with self._lock:
            return Loads(inflight.engine for inflight in self._inflight.values())

    def add(self, requests: Sequence[EngineRequest], consumer: OutputConsumer, *, admitted: bool = False) -> None:
        """Adds the requests together. Unless they are `admitted`, raises EngineError if the queue is already full."""
        with self._lock:
            if self.unavailable_reason:
                raise EngineError(self.unavailable_reason, code="engine_unavailable")
            if not admitted:
                self._check_room()
            self._inflight |= {request.rid: InflightRequest(request, consumer) for request in requests}
        self._wake_sender()

    def check_room(self) -> None:
        with self._lock:
            self._check_room()

    def unsent(self) -> list[InflightRequest]:
        """Returns the requests to send now. The sender sets their `engine`."""
        with self._lock:
            everything = list(self._inflight.values())
        quarantined = [inflight for inflight in everything if inflight.quarantined]
        due = quarantined[:1] if quarantined else everything  # A quarantined request must run alone.
        return [inflight for inflight in due if inflight.engine is None]

    def cancel(self, rids: list[str]) -> list[InflightRequest]:
        """Ends the requests that no engine has. Returns the others, which the caller must abort on their engines."""
        sent = []
        for rid in rids:
            if inflight := self._inflight.get(rid):
                inflight.cancelled = True
                if inflight.engine is None:
                    self.deliver(aborted(rid, "cancelled"), None)
                else:
                    sent.append(inflight)
        return sent

    def find(self, rid: str, engine: EngineHandle | None) -> InflightRequest | None:
        """Returns the request only if it is on that engine."""
        inflight = self._inflight.get(rid)
        return inflight if inflight and inflight.engine is engine else None

    def deliver(self, output: EngineOutput, engine: EngineHandle | None) -> None:
        """Passes an output to its consumer, unless the request has since moved to another engine."""
        with self._lock:
            if (inflight := self.find(output.rid, engine)) is None:
                return
            if output.completion_tokens > inflight.completion_tokens + len(output.token_ids):
                output = aborted(output.rid, "Some of the engine's output was lost")
            infer_stop_token(output, inflight.request)
            was_quarantined = inflight.quarantined
            self._record(inflight, output)
            inflight.consumer.on_output(output)
            if self.finished or (was_quarantined and not inflight.quarantined):
                self._wake_sender()

    def _record(self, inflight: InflightRequest, output: EngineOutput) -> None:
        inflight.acknowledged = True
        if inflight.engine:
            output.fingerprint = _fingerprint_for(inflight.request, inflight.engine.exact_fingerprint)
            inflight.fingerprint = inflight.fingerprint or inflight.engine.exact_fingerprint
        if not inflight.new_ids:  # After a crash, finding its own blocks again is not a cache hit.
            inflight.cached_tokens = output.cached_tokens
        output.cached_tokens = inflight.cached_tokens
        if output.token_ids or output.finish_reason:
            inflight.new_ids += output.token_ids
            inflight.weights = inflight.weights or (inflight.engine.weights if inflight.engine else "")
            inflight.progressed = True
            inflight.crashes = inflight.uncounted_crashes = 0
        if output.finish_reason:
            del self._inflight[output.rid]
            if self._keep_finished:
                self.finished.append(inflight)

    def on_crash(self, engine: EngineHandle) -> None:
        """Makes the engine's requests unsent again, and drops one that is found to be poison."""
        with self._lock:
            lost = [inflight for inflight in self._inflight.values() if inflight.engine is engine]
            without_token = [inflight for inflight in lost if not inflight.progressed]
            for inflight in lost:
                # When several engines die together, a request may be passed to one that is already dead.
                died_together = not inflight.acknowledged and engine.joined_at < inflight.last_crash
                if died_together and inflight.uncounted_crashes < _MAX_UNCOUNTED_CRASHES:
                    inflight.uncounted_crashes += 1
                else:
                    inflight.crashes += 1
                inflight.engine = None
                inflight.acknowledged = inflight.progressed = False
                inflight.last_crash = time.monotonic()
            poison = None
            fatal_crashes = _QUARANTINE_CRASHES if len(lost) == 1 else _QUARANTINE_CRASHES + 1
            if len(without_token) == 1 and without_token[0].crashes >= fatal_crashes:
                poison = self._inflight.pop(without_token[0].rid)
                for inflight in self._inflight.values():
                    inflight.crashes = 0  # Otherwise the whole queue would go one at a time, ahead of new requests.
        if poison:
            log.error("Dropped a request that keeps crashing the engine")
            poison.consumer.fail(EngineError("This request keeps crashing the engine", code="engine_crashed"))
        self.cancel([inflight.rid for inflight in lost if inflight.cancelled])

    def fail_all(self, reason: str) -> None:
        """Fails every request. New ones fail too, until `unavailable_reason` is cleared."""
        with self._lock:
            self.unavailable_reason = reason
            for consumer in {inflight.consumer for inflight in self._inflight.values()}:
                consumer.fail(EngineError(reason, code="engine_unavailable"))
            self._inflight = {}

    def _check_room(self) -> None:
        if self.limit is None:
            return
        queued = self._inflight.values()
        if len({one.queue_key for one in queued}) >= self.limit or sum(one.size for one in queued) >= _MAX_QUEUE_BYTES:
            raise EngineError("The server has too many requests waiting; try again shortly", code="overloaded")


def _fingerprint_for(request: EngineRequest, of_engine: str) -> str:
    if of_engine and isinstance(request, GenerationRequest) and request.adapter:
        return xxhash.xxh3_128_hexdigest((of_engine + request.adapter.digest).encode())
    return of_engine
