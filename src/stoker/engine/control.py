"""The engine's answers to CONTROL requests."""

import msgspec

from stoker.engine.engine import Engine
from stoker.wire.control import Control, ControlReply, Forget, SetState, SetStateReply, StateReply


def answer_control(engine: Engine, request: Control) -> ControlReply:
    if not isinstance(request, SetState):
        return StateReply(rid=request.rid, internal_state=msgspec.structs.asdict(engine.state()))
    try:
        forget = msgspec.convert(request.server_args.get("forget"), Forget)
        engine.forget(forget)
    except (msgspec.ValidationError, OverflowError):
        return SetStateReply(rid=request.rid, updated=False, server_args={})
    return SetStateReply(rid=request.rid, updated=True, server_args={})
