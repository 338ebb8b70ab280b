"""CONTROL requests and their replies. Each request gets one reply, and those of a kind are answered in order."""

from typing import Any, Literal

from msgspec import Struct

# These two are public under this module's name.
from stoker.protocol.engine import EngineState as EngineState
from stoker.protocol.engine import Forget as Forget


class Control(Struct, array_like=True, kw_only=True):
    rid: str | None = None
    http_worker_ipc: str | None = None


class GetState(Control, tag="GetInternalStateReq"):
    pass


class StateReply(Control, kw_only=True, tag="GetInternalStateReqOutput"):
    internal_state: dict[str, Any]  # A Stoker engine sends an `EngineState`.


class SetState(Control, kw_only=True, tag="SetInternalStateReq"):
    """A Stoker engine knows two keys: `forget`, with a `Forget` map, and `drop_adapter`, with a digest."""

    server_args: dict[str, Any]


class SetStateReply(Control, kw_only=True, tag="SetInternalStateReqOutput"):
    updated: bool
    server_args: dict[str, Any]


class Flush(Control, tag="FlushCacheReqInput"):
    """Drops the cached prefixes, in memory and on disk. It fails while requests are live."""


class FlushReply(Control, kw_only=True, tag="FlushCacheReqOutput"):
    success: bool


class Pause(Control, kw_only=True, tag="PauseSchedulerReqInput"):
    """The modes cancel live requests, delay the reply until they end, or freeze them. New requests wait."""

    mode: Literal["abort", "wait", "keep"] = "abort"


class PauseReply(Control, kw_only=True, tag="PauseSchedulerReqOutput"):
    success: bool
    message: str = ""


class Resume(Control, tag="ResumeSchedulerReqInput"):
    pass


class ResumeReply(Control, kw_only=True, tag="ResumeSchedulerReqOutput"):
    success: bool
    message: str = ""


class IsPaused(Control, tag="IsSchedulerPausedReqInput"):
    pass


class IsPausedReply(Control, kw_only=True, tag="IsSchedulerPausedReqOutput"):
    is_paused: bool


class ReleaseMemory(Control, kw_only=True, tag="ReleaseMemoryOccupationReqInput"):
    tags: list[str] | None = None


class ReleaseMemoryReply(Control, kw_only=True, tag="ReleaseMemoryOccupationReqOutput"):
    success: bool = True
    message: str = ""


class ResumeMemory(Control, kw_only=True, tag="ResumeMemoryOccupationReqInput"):
    tags: list[str] | None = None


class ResumeMemoryReply(Control, kw_only=True, tag="ResumeMemoryOccupationReqOutput"):
    success: bool = True
    message: str = ""


class IsSleeping(Control, tag="IsSleepingReqInput"):
    pass


class IsSleepingReply(Control, kw_only=True, tag="IsSleepingReqOutput"):
    is_sleeping: bool


ControlRequest = GetState | SetState | Flush | Pause | Resume | IsPaused | ReleaseMemory | ResumeMemory | IsSleeping
_PauseReplies = PauseReply | ResumeReply | IsPausedReply
_MemoryReplies = ReleaseMemoryReply | ResumeMemoryReply | IsSleepingReply
ControlReply = StateReply | SetStateReply | FlushReply | _PauseReplies | _MemoryReplies
