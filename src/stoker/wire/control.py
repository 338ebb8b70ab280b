"""CONTROL requests and their replies. Each request gets one reply, and those of a kind are answered in order."""

from typing import Any

from msgspec import Struct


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
    hit_tokens: dict[str, int] = {}  # total prompt tokens found, by tier: memory or disk
    computed_tokens: int = 0  # total, drafts included
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class Forget(Struct):
    """Drop what is cached of these tokens beyond the first `keep`, unless another text goes on from it."""

    token_ids: list[int]
    keep: int = 0
    cache_salt: str = ""


class SetState(Control, kw_only=True, tag="SetInternalStateReq"):
    """Our engine knows one key, `forget`, whose value is a `Forget` map."""

    server_args: dict[str, Any]


class SetStateReply(Control, kw_only=True, tag="SetInternalStateReqOutput"):
    updated: bool
    server_args: dict[str, Any]


ControlRequest = GetState | SetState
ControlReply = StateReply | SetStateReply
