"""One frontend's messages, turned into an engine's work and its answers."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import msgspec

from stoker.engine.base import EngineBase
from stoker.engine.build import assemble
from stoker.engine.serving.output import Latencies, OutputCoalescer
from stoker.errors import RequestError
from stoker.options import EngineLaunch
from stoker.wire import control
from stoker.wire.codec import Abort, Input, Output, UndecodableError
from stoker.wire.engine_link import EngineLink, FrontendGoneError
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row, abort_row, to_batch

log = logging.getLogger(__name__)

_WAITING_POLL_MS = 2


class Dispatcher:
    def __init__(self, engine: EngineBase[Any], index: int, send: Callable[[Output], None]) -> None:
        self._engine, self._index, self._send = engine, index, send
        self._latencies = Latencies()
        self._outbox = OutputCoalescer(self._send_batch)
        self._rows: list[Row] = []  # in answer to messages
        self._paused = False
        self._draining: list[control.Pause] = []  # answered once the live requests have ended
        self._held: list[GenerateRequest] = []  # they came during the pause

    @property
    def wait_ms(self) -> int | None:
        """How long the next message can be waited for."""
        if self._engine.idle or self._frozen:
            return None
        return _WAITING_POLL_MS if self._engine.only_waiting else 0

    @property
    def _frozen(self) -> bool:
        return self._paused and not self._draining

    def turn(self, messages: list[Input | UndecodableError]) -> None:
        """Read what has arrived, and take a step."""
        for message in messages:
            self._take(message)
        if messages:
            self._send_rows()
        if not self._frozen:
            started = time.perf_counter()
            rows = self._engine.step()
            self._outbox.gather(rows, time.perf_counter() - started)
        if self._engine.idle:
            self._end_draining(success=True)

    def _take(self, message: Input | UndecodableError) -> None:
        if isinstance(message, GenerateRequest):
            self._add(message)
        elif isinstance(message, Abort):
            cancelled = [str(request.rid) for request in self._held if request.rid in message.rids]
            self._held = [request for request in self._held if request.rid not in cancelled]
            self._rows += [abort_row(rid, "aborted by the frontend") for rid in cancelled]
            self._rows += self._engine.abort(message.rids)
        elif not isinstance(message, UndecodableError):
            if reply := self._answer(message):
                self._reply(message, reply)
        elif message.rid is None:
            log.warning("Dropped a message that does not decode: %s", message)
        else:
            self._rows += self._engine.refuse(message.rid, RequestError(f"the request does not decode: {message}"))

    def _add(self, request: GenerateRequest) -> None:
        if self._paused:
            self._held.append(request)
            return
        self._latencies.start(request)
        self._outbox.expect(request)
        try:
            self._rows += self._engine.add(request)
        except Exception:  # one request's fault must not end the others
            log.exception("Could not take a request")
            self._engine.abort([str(request.rid)])
            self._rows.append(abort_row(str(request.rid), "the engine could not take this request"))

    def _answer(self, request: control.ControlRequest) -> control.ControlReply | None:
        engine = self._engine
        match request:
            case control.GetState():
                state = self._latencies.added_to(engine.state())
                return control.StateReply(internal_state=msgspec.structs.asdict(state))
            case control.SetState():
                return control.SetStateReply(updated=self._forget(request.server_args), server_args={})
            case control.Flush():
                if engine.idle:
                    engine.flush()
                return control.FlushReply(success=engine.idle)
            case control.Pause():
                return self._pause(request)
            case control.Resume():
                self._end_draining(success=False)
                self._paused, held, self._held = False, self._held, []
                for waiting in held:
                    self._add(waiting)
                return control.ResumeReply(success=True)
            case control.IsPaused():
                return control.IsPausedReply(is_paused=self._paused)
            case control.ReleaseMemory():
                return control.ReleaseMemoryReply(success=False, message="this engine cannot release its memory")
            case control.ResumeMemory():
                return control.ResumeMemoryReply()
            case control.IsSleeping():
                return control.IsSleepingReply(is_sleeping=False)

    def _forget(self, arguments: dict[str, Any]) -> bool:
        try:
            self._engine.forget(msgspec.convert(arguments.get("forget"), control.Forget))
        except (msgspec.ValidationError, OverflowError):
            return False
        return True

    def _pause(self, request: control.Pause) -> control.PauseReply | None:
        self._paused = True
        if request.mode == "wait":
            self._draining.append(request)
            return None
        if request.mode == "abort":
            self._rows += self._engine.abort(list(self._engine.live))
        self._end_draining(success=self._engine.idle)
        return control.PauseReply(success=True)

    def _end_draining(self, *, success: bool) -> None:
        message = "" if success else "a later request ended this pause before the live requests did"
        while self._draining:
            self._reply(self._draining.pop(0), control.PauseReply(success=success, message=message))

    def _reply(self, request: control.Control, reply: control.ControlReply) -> None:
        self._send_rows()  # what came before it is answered before it
        reply.rid = request.rid
        self._send(reply)

    def _send_rows(self) -> None:
        self._outbox.send(self._rows)
        self._rows = []

    def _send_batch(self, rows: list[Row]) -> None:
        for row in rows:
            self._latencies.observe(row)
        self._send(to_batch(rows, self._engine.load(self._index)))


def serve(launch: EngineLaunch) -> None:
    engine, registration = assemble(launch)
    gc.freeze()
    while True:
        if not launch.supervised:
            log.info("Waiting for a frontend at %s", launch.connect)
        with suppress(FrontendGoneError), closing(EngineLink(launch.connect, launch.index, registration)) as link:
            dispatcher = Dispatcher(engine, launch.index, link.send)
            while True:
                dispatcher.turn(link.receive(wait_ms=dispatcher.wait_ms))
        engine.abort(list(engine.live))
