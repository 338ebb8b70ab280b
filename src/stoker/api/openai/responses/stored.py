"""Stored responses. Each is a one-turn session, forked from the previous response. Session and turn have its id.

The turn's attachment holds the `response` as it was sent, and its `input` items. An image's base64 is stored only in
the turn's messages, and the attachment's `images` records where in the items it belongs.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker.api.dialect import Call
from stoker.api.openai.responses.items import Item
from stoker.api.replies import page, page_size
from stoker.checks import unsupported
from stoker.errors import RequestError
from stoker.sessions.records import Turn
from stoker.sessions.store import SessionStore
from stoker.tasks.turns.history import stored_urls, trim

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")
_MAX_REFERENCED_BYTES = 32 << 20  # as much as a request's body could hold


def chain(store: SessionStore, response_id: str, param: str = "response_id", missing: str = "not_found") -> list[Turn]:
    """Returns the turns from the first response of the chain up to this one."""
    with _as_response(response_id, param, missing):
        return store.path(response_id, response_id, _trim)


def _trim(turn: Turn) -> Turn:
    """Keeps only the response's items."""
    attachment = turn.content.attachment | {"response": {"output": turn.content.attachment["response"]["output"]}}
    return replace(turn, content=replace(trim(turn).content, attachment=attachment))


def _turn(store: SessionStore, response_id: str, param: str = "response_id") -> Turn:
    with _as_response(response_id, param):
        return store.turn(response_id, response_id)


@contextmanager
def _as_response(response_id: str, param: str = "response_id", missing: str = "not_found") -> Iterator[None]:
    """Rewords the store's errors, which speak of sessions."""
    try:
        yield
    except RequestError as error:
        if error.code == "not_found":
            raise RequestError(f"There is no stored response {response_id}", param=param, code=missing) from None
        if error.code == "request_too_large":
            raise RequestError(str(error), param=param, code=error.code) from None
        raise RequestError(f"Invalid {param}: it is not the id of a response", param=param) from None


def with_input(turn: Turn, items: list[Item]) -> Turn:
    numbers = {text: number for number, text in enumerate(_base64_images(turn))}
    items = copy.deepcopy(items)
    places = []
    for index, item in enumerate(items):
        for key in ("content", "output"):
            parts = item.get(key)
            for position, part in enumerate(parts if isinstance(parts, list) else ()):
                if isinstance(part, dict) and isinstance(part.get("image_url"), str):
                    header, comma, text = part["image_url"].partition(",")
                    if text in numbers:
                        part["image_url"] = header + comma
                        places.append((index, key, position, numbers[text]))
    attachment = turn.content.attachment | {"input": items, "images": places}
    return replace(turn, content=replace(turn.content, attachment=attachment))


def _input_of(turn: Turn) -> list[Item]:
    items: list[Item] = turn.content.attachment["input"]
    if places := turn.content.attachment.get("images"):
        items = copy.deepcopy(items)
        texts = _base64_images(turn)
        for index, key, position, number in places:
            items[index][key][position]["image_url"] += texts[number]
    return items


def _base64_images(turn: Turn) -> list[str]:
    return [url.partition(",")[2] for url in stored_urls(turn.content.messages)]


def items_of(turns: list[Turn]) -> Iterator[Item]:
    for turn in turns:
        yield from _input_of(turn)
        yield from turn.content.attachment["response"]["output"]


def resolve_references(store: SessionStore, items: list[Item]) -> list[Item]:
    """Replaces each `item_reference` by the stored item. An item's id contains the id of its response."""
    places: dict[str | None, list[int]] = {}
    for index, item in enumerate(items):
        if item["type"] == "item_reference":
            match = _ITEM_ID.fullmatch(str(item["id"]))
            places.setdefault(match and f"resp_{match[1]}", []).append(index)
    resolved, size = items.copy(), 0
    for response_id, indexes in places.items():
        turns = [_turn(store, response_id, f"input[{indexes[0]}].id")] if response_id else []
        by_id = {item["id"]: item for item in reversed(list(items_of(turns)))}
        for index in indexes:
            param = f"input[{index}].id"
            if (found := by_id.get(str(items[index]["id"]))) is None:
                raise RequestError(f"{param} is not the id of a stored item", param=param, code="not_found")
            resolved[index] = found
            size += len(msgspec.json.encode(found))
            if size > _MAX_REFERENCED_BYTES:
                message = f"The items that input refers to take over {_MAX_REFERENCED_BYTES >> 20} MiB"
                raise RequestError(message, param=param, code="request_too_large")
    return resolved


def retrieve(call: Call) -> Any:
    if call.query.get("stream", "false") != "false":
        raise unsupported("stream", "Streaming a stored response")
    return _turn(call.store, call.path["id"]).content.attachment["response"]


def delete(call: Call) -> dict[str, Any]:
    with _as_response(call.path["id"]):
        call.store.delete(call.path["id"], required_rid=call.path["id"])
    return {"id": call.path["id"], "object": "response", "deleted": True}


def input_items(call: Call) -> dict[str, Any]:
    limit = page_size(call.query, default=20, maximum=100)
    order = call.query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise RequestError("order must be asc or desc", param="order")
    *earlier, last = chain(call.store, call.path["id"])
    items = [*items_of(earlier), *_input_of(last)][:: 1 if order == "asc" else -1]
    if after := call.query.get("after"):
        # An item that was sent twice keeps its id. Paging from its first position would never end.
        places = [index for index, item in enumerate(items) if item["id"] == after]
        if not places:
            raise RequestError("after is not the id of one of these items", param="after")
        items = items[places[-1] + 1 :]
    return page(items, limit)
