"""Sessions as JSON, the same over HTTP, in the library and on the command line."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import asdict

from stoker.sessions.listing import Entry
from stoker.sessions.records import SessionInfo, Turn

_PRIVATE_FIELDS = ("rendered", "attachment", "cache_salt", "media", "omits_images")


def summary(info: SessionInfo) -> dict[str, Any]:
    times = {"created": int(info.created), "updated": int(info.updated)}
    turns = {"newest": info.newest, "forked_at": info.forked_at}
    damage = {"title_damaged": True} if info.title_damaged else {}
    return {"id": info.id, "object": "session", "title": info.title, **damage, **times, **turns}


def listed(entry: Entry) -> dict[str, Any]:
    match = {"snippet": entry.snippet.text, "snippet_rid": entry.snippet.rid} if entry.snippet else {}
    return summary(entry.info) | {"preview": entry.preview} | match


def export(info: SessionInfo, turns: list[Turn]) -> dict[str, Any]:
    return summary(info) | {"turns": list(map(_turn, turns))}


def export_json(info: SessionInfo, turns: Iterable[Turn], encode: Callable[[Any], bytes]) -> Iterator[bytes]:
    """Yields the JSON of `export` one turn at a time, since a session may be as large as the store."""
    yield encode(export(info, [])).removesuffix(b"]}")
    for index, turn in enumerate(turns):
        yield b"," * bool(index) + encode(_turn(turn))
    yield b"]}"


def _turn(turn: Turn) -> dict[str, Any]:
    return {
        "rid": turn.rid,
        "parent": turn.parent,
        "created": int(turn.created),
        **{name: value for name, value in asdict(turn.content).items() if name not in _PRIVATE_FIELDS},
        "total_tokens": turn.shared + len(turn.added),
        "shared_tokens": turn.shared,
        "token_ids": turn.added,
    }
