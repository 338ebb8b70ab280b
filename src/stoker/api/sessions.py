"""/v1/sessions. Turns are added through the `session` field of chat and completions."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, TypedDict

import msgspec

from stoker.api.body import BodyDecoder
from stoker.api.dialect import Call, JsonRoute
from stoker.api.replies import page, page_size
from stoker.checks import checked
from stoker.errors import RequestError
from stoker.sessions import views

_CHUNK_BYTES = 4 << 20


Title = Annotated[str, msgspec.Meta(max_length=200)]
Query = Annotated[str, msgspec.Meta(max_length=200)]


class NewSessionBody(TypedDict, total=False):
    title: Title


class ForkBody(NewSessionBody, total=False):
    rid: str


class RenameBody(TypedDict):
    title: Title


def _title(call: Call) -> str | None:
    """Returns None for a blank title."""
    return call.body.get("title", "").strip() or None


def _create(call: Call) -> dict[str, Any]:
    return views.summary(call.store.create(_title(call)))


def _list(call: Call) -> dict[str, Any]:
    limit = page_size(call.query, default=100, maximum=1000)
    after = call.query.get("after")
    if not (query := checked(call.query.get("q", ""), Query, "q").strip()):
        return page(list(map(views.listed, call.store.entries(limit + 1, after))), limit)
    entries, damaged, stopped_after = call.store.search(query, limit + 1, after)
    rest = {"has_more": True, "last_id": stopped_after} if stopped_after else {}
    return page(list(map(views.listed, entries)), limit) | rest | {"damaged": damaged}


def _show(call: Call) -> msgspec.Raw | Iterator[bytes]:
    """A session of more than one chunk is streamed."""
    chunks = _joined(views.export_json(*call.store.scan(call.path["id"]), msgspec.json.encode))
    first, second = next(chunks), next(chunks, None)
    return msgspec.Raw(first) if second is None else itertools.chain([first, second], chunks)


def _joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for piece in pieces:
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
        chunk += piece
    yield bytes(chunk)


def _fork(call: Call) -> dict[str, Any]:
    if "offset" in call.body:
        raise RequestError("A fork starts at a whole turn; give offset with its next turn", param="offset")
    return views.summary(call.store.fork(call.path["id"], call.body.get("rid"), _title(call)))


def _rename(call: Call) -> dict[str, Any]:
    return views.summary(call.store.rename(call.path["id"], _title(call)))


def _delete(call: Call) -> dict[str, Any]:
    call.store.delete(call.path["id"])
    return {"id": call.path["id"], "object": "session", "deleted": True}


_PATH = "/v1/sessions/{id:path}"  # It also matches an id with a slash, so that the error can call the id invalid.
ROUTES = [
    JsonRoute("POST", "/v1/sessions", "Create a session", _create, BodyDecoder(NewSessionBody, ignored={"model"})),
    JsonRoute("GET", "/v1/sessions", "List or search the sessions, newest first", _list, query=("limit", "after", "q")),
    JsonRoute("POST", f"{_PATH}/fork", "Fork a session", _fork, BodyDecoder(ForkBody, ignored={"offset"})),
    JsonRoute("GET", _PATH, "Get a session with its turns", _show),
    JsonRoute("PATCH", _PATH, "Rename a session", _rename, BodyDecoder(RenameBody)),
    JsonRoute("DELETE", _PATH, "Delete a session", _delete),
]
