"""/v1/sessions. Turns are added through the `session` field of chat and completions."""

from collections.abc import Mapping
from typing import Any

from stoker.api.dialect import Call, Dialect, Query, log_unknown
from stoker.api.openai.errors import error_body
from stoker.checks import checked
from stoker.errors import RequestError
from stoker.sessions import views
from stoker.tasks.turns.store import open_store


def page_size(query: Mapping[str, str], default: int, most: int) -> int:
    text = query.get("limit", str(default))
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
        raise RequestError(f"limit must be from 1 to {most}", param="limit")
    return int(text)


def page(items: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    data = items[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > limit}


def _create(call: Call) -> dict[str, Any]:
    log_unknown(call.fields.keys() - {"model"})
    return views.summary(open_store().create())


def _list(call: Call) -> dict[str, Any]:
    limit = page_size(call.query, default=100, most=1000)
    return page(list(map(views.summary, open_store().recent(limit + 1, call.query.get("after")))), limit)


def _show(call: Call) -> dict[str, Any]:
    return views.export(*open_store().turns(call.path["id"]))


def _fork(call: Call) -> dict[str, Any]:
    if "offset" in call.fields:
        raise RequestError("A fork starts at a whole turn; give offset with its next turn", param="offset")
    log_unknown(call.fields.keys() - {"rid"})
    return views.summary(open_store().fork(call.path["id"], checked(call.fields.get("rid"), str | None, "rid")))


def _delete(call: Call) -> dict[str, Any]:
    open_store().delete(call.path["id"])
    return {"id": call.path["id"], "object": "session", "deleted": True}


# `path` lets an id with a slash through, to be refused by name.
DIALECT = Dialect(
    [
        Query("POST", "/v1/sessions", _create),
        Query("GET", "/v1/sessions", _list),
        Query("POST", "/v1/sessions/{id:path}/fork", _fork),
        Query("GET", "/v1/sessions/{id:path}", _show),
        Query("DELETE", "/v1/sessions/{id:path}", _delete),
    ],
    error_body,
)
