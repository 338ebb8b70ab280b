"""Turns the wire's messages into calls on an engine, and its outputs into batches."""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from stoker.errors import RequestError
from stoker.protocol.engine import EngineState, Forget, Load
from stoker.protocol.output import EngineOutput
from stoker.protocol.request import EngineRequest
from stoker.wire import control
from stoker.wire.choices import PreviousChoice
from stoker.wire.codec import Abort, Input, Output, UndecodableError
from stoker.wire.messages import GenerateRequest, to_batch
from stoker.wire.outputs import to_row
from stoker.wire.requests import from_message

log = logging.getLogger(__name__)


class EngineHandler(Protocol):
    """`stoker.engine.loop.EngineLoop` implements this."""

    paused: bool

    def add(self, request: EngineRequest) -> None: ...
    def refuse(self, rid: str, error: RequestError) -> None: ...
    def abort(self, rids: list[str]) -> None: ...
    def state(self) -> EngineState: ...
    def forget(self, what: Forget) -> None: ...
    def drop_adapter(self, digest: str) -> None: ...
    def flush_cache(self) -> bool: ...
    def pause(self, mode: str, done: Callable[[bool], None]) -> None: ...
    def resume(self) -> None: ...
    def send_immediate_outputs(self) -> None: ...


class EngineAdapter:
    def __init__(self, send: Callable[[Output], None]) -> None:
        self._send = send
        self._previous = PreviousChoice()

    def send_outputs(self, outputs: list[EngineOutput], load: Load) -> None:
        self._send(to_batch(list(map(to_row, outputs)), load))

    def dispatch(self, messages: list[Input | UndecodableError], handler: EngineHandler) -> None:
        for message in messages:
            if isinstance(message, GenerateRequest):
                _add(message, self._previous, handler)
            elif isinstance(message, Abort):
                handler.abort(message.rids)
            elif not isinstance(message, UndecodableError):
                self._control(message, handler)
            elif message.rid is None:
                log.warning("Dropped a message that does not decode: %s", message)
            else:
                handler.refuse(message.rid, RequestError(f"the request does not decode: {message}"))
        if messages:
            handler.send_immediate_outputs()

    def _control(self, request: control.ControlRequest, handler: EngineHandler) -> None:
        def reply(message: control.ControlReply) -> None:
            handler.send_immediate_outputs()  # Earlier messages are answered first.
            message.rid = request.rid
            self._send(message)

        def on_paused(success: bool) -> None:
            reason = "" if success else "a later request ended this pause before the live requests did"
            reply(control.PauseReply(success=success, message=reason))

        match request:
            case control.GetState():
                reply(control.StateReply(internal_state=msgspec.structs.asdict(handler.state())))
            case control.SetState():
                reply(control.SetStateReply(updated=_set_state(request.server_args, handler), server_args={}))
            case control.Flush():
                reply(control.FlushReply(success=handler.flush_cache()))
            case control.Pause():
                handler.pause(request.mode, on_paused)
            case control.Resume():
                handler.resume()
                reply(control.ResumeReply(success=True))
            case control.IsPaused():
                reply(control.IsPausedReply(is_paused=handler.paused))
            case control.ReleaseMemory():
                reply(control.ReleaseMemoryReply(success=False, message="this engine cannot release its memory"))
            case control.ResumeMemory():
                reply(control.ResumeMemoryReply())
            case control.IsSleeping():
                reply(control.IsSleepingReply(is_sleeping=False))


def _add(message: GenerateRequest, previous: PreviousChoice, handler: EngineHandler) -> None:
    try:
        request = from_message(message, previous)
    except Exception as error:  # One request's fault must not end the others.
        if not isinstance(error, RequestError):
            log.exception("Could not read a request")
            error = RequestError("the engine could not read this request")
        if message.rid is None:
            log.warning("Dropped a request that has no id")
        for rid in [message.rid] if isinstance(message.rid, str) else message.rid or ():
            handler.refuse(rid, error)
    else:
        handler.add(request)


def _set_state(arguments: dict[str, Any], handler: EngineHandler) -> bool:
    if isinstance(digest := arguments.get("drop_adapter"), str):
        handler.drop_adapter(digest)
        return True
    try:
        handler.forget(msgspec.convert(arguments.get("forget"), Forget))
    except (msgspec.ValidationError, OverflowError):
        return False
    return True
