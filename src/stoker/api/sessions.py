"""/v1/sessions. Turns are added through the `session` field of chat and completions."""

import itertools
from collections.abc import Iterator
from typing import Any, TypedDict

import msgspec

from stoker.api.body import BodyDecoder
from stoker.api.dialect import Call, JsonRoute
from stoker.api.replies import page, page_size
from stoker.errors import RequestError
from stoker.sessions import views

_CHUNK_BYTES = 4 << 20


class NewSessionBody(TypedDict):
    pass


class ForkBody(TypedDict, total=False):
    rid: str


def _create(call: Call) -> dict[str, Any]:
    return views.summary(call.store.create())


def _list(call: Call) -> dict[str, Any]:
    limit = page_size(call.query, default=100, maximum=1000)
    return page(list(map(views.summary, call.store.recent(limit + 1, call.query.get("after")))), limit)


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
    return views.summary(call.store.fork(call.path["id"], call.body.get("rid")))


def _delete(call: Call) -> dict[str, Any]:
    call.store.delete(call.path["id"])
    return {"id": call.path["id"], "object": "session", "deleted": True}


_PATH = "/v1/sessions/{id:path}"  # It also matches an id with a slash, so that the error can call the id invalid.
ROUTES = [
    JsonRoute("POST", "/v1/sessions", "Create a session", _create, BodyDecoder(NewSessionBody, ignored={"model"})),
    JsonRoute("GET", "/v1/sessions", "List the sessions, newest first", _list, query=("limit", "after")),
    JsonRoute("POST", f"{_PATH}/fork", "Fork a session", _fork, BodyDecoder(ForkBody, ignored={"offset"})),
    JsonRoute("GET", _PATH, "Get a session with its turns", _show),
    JsonRoute("DELETE", _PATH, "Delete a session", _delete),
]
