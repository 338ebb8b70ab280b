"""Answers a batch's request by calling the ASGI app without a connection, so that it is served as over HTTP."""

import asyncio
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from stoker.api.replies import json_line
from stoker.batches.records import new_id
from stoker.batches.requests import BatchRequest
from stoker.batches.results import Result
from stoker.server.keys import NO_KEY, Key


class Response(NamedTuple):
    status: int
    body: bytes
    retry_after: int | None  # It is set if the same request may succeed later.

    @property
    def error(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(self.body)["error"])


async def post(app: ASGIApp, request: BatchRequest, key: Key = NO_KEY) -> Response:
    """Runs the request at the priority `background`. Cancelling this cancels the request."""
    headers = {"x-api-key": key.secret.encode().decode("latin-1"), "x-stoker-priority": "background"}
    scope = {
        "type": "http",
        "method": "POST",
        "path": request.url,
        "query_string": b"",
        "headers": Headers(headers).raw,
    }
    unread: asyncio.Queue[Message] = asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": request.body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, unread.get, send)
    head, *pieces = sent
    retry_after = Headers(raw=head["headers"]).get("retry-after")
    return Response(head["status"], b"".join(one["body"] for one in pieces), int(retry_after) if retry_after else None)


def result_of(request: BatchRequest, response: Response | None) -> Result:
    """Returns the line of the output file. A request that has an error of its own has no response."""
    id = new_id("batch_req_")
    fields: dict[str, Any] = {"id": id, "custom_id": request.custom_id, "response": None, "error": None}
    if response:
        fields["response"] = {"status_code": response.status, "request_id": id, "body": msgspec.Raw(response.body)}
    if request.error:
        fields["error"] = {"code": request.error.code, "message": str(request.error), "param": request.error.param}
    return Result(json_line(fields | {"line": request.line}), failed=not response or response.status != 200)
