"""CONTROL requests and their replies. Each request gets one reply, and those of a kind are answered in order."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

_Word = Annotated[int, Meta(ge=0)]


class Control(Struct, array_like=True, kw_only=True):
    rid: str | None = None
    http_worker_ipc: str | None = None


class GetState(Control, kw_only=True, tag="GetInternalStateReq"):
    pass


class StateReply(Control, kw_only=True, tag="GetInternalStateReqOutput"):
    internal_state: dict[str, Any]


class EngineState(Struct, kw_only=True):
    """What our engine puts in `internal_state`. Totals count from its start."""

    running: dict[str, int] = {}  # by priority class
    waiting: dict[str, int] = {}
    kv_active_pages: int = 0
    kv_cached_pages: int = 0
    kv_total_pages: int = 0
    disk_cache_bytes: int = 0
    hit_tokens: dict[str, int] = {}  # total prompt tokens found, by tier: memory, disk or transfer
    computed_tokens: int = 0  # total, drafts included
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    viewed_tiles: int = 0  # total runs of the vision tower
    # For requests with a `created_time`: how many, and their seconds from then in all.
    first_tokens: int = 0
    first_token_seconds: float = 0
    finished_requests: int = 0
    request_seconds: float = 0


class Forget(Struct):
    """Drop what is cached of these tokens beyond the first `keep`, unless another text goes on from it."""

    token_ids: list[int]
    keep: int = 0
    cache_salt: str = ""
    media: list[tuple[_Word, _Word, _Word]] = []  # each run's first and last position, and its content hash


class SetState(Control, kw_only=True, tag="SetInternalStateReq"):
    """Our engine knows one key, `forget`, whose value is a `Forget` map."""

    server_args: dict[str, Any]


class SetStateReply(Control, kw_only=True, tag="SetInternalStateReqOutput"):
    updated: bool
    server_args: dict[str, Any]


class Flush(Control, kw_only=True, tag="FlushCacheReqInput"):
    """Drop the cached prefixes, in memory and on disk. It fails while requests are live."""


class FlushReply(Control, kw_only=True, tag="FlushCacheReqOutput"):
    success: bool


class Pause(Control, kw_only=True, tag="PauseSchedulerReqInput"):
    """Live requests are cancelled, left to end before the reply, or frozen. New ones wait."""

    mode: Literal["abort", "wait", "keep"] = "abort"


class PauseReply(Control, kw_only=True, tag="PauseSchedulerReqOutput"):
    success: bool
    message: str = ""


class Resume(Control, kw_only=True, tag="ResumeSchedulerReqInput"):
    pass


class ResumeReply(Control, kw_only=True, tag="ResumeSchedulerReqOutput"):
    success: bool
    message: str = ""


class IsPaused(Control, kw_only=True, tag="IsSchedulerPausedReqInput"):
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


class IsSleeping(Control, kw_only=True, tag="IsSleepingReqInput"):
    pass


class IsSleepingReply(Control, kw_only=True, tag="IsSleepingReqOutput"):
    is_sleeping: bool


ControlRequest = GetState | SetState | Flush | Pause | Resume | IsPaused | ReleaseMemory | ResumeMemory | IsSleeping
ControlReply = (
    StateReply
    | SetStateReply
    | FlushReply
    | PauseReply
    | ResumeReply
    | IsPausedReply
    | ReleaseMemoryReply
    | ResumeMemoryReply
    | IsSleepingReply
)
