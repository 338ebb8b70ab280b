"""Serves one route as plain ASGI, which notices a disconnect at any stage."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.api.body import parse_json
from stoker.api.dialect import Call, Dialect, Handler, JsonRoute, Models, Route, StreamingHandler
from stoker.api.replies import error_code, public_error
from stoker.errors import EngineError, ModelError, RequestError, StokerError
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions, check_scheduling
from stoker.server.models.catalog import Catalog, NotLoadedError
from stoker.server.telemetry import RequestContext
from stoker.tasks.turns.store import open_store

T = TypeVar("T")

MAX_BODY_BYTES = 32 << 20
KEEP_ALIVE_SECONDS = 10
_PRIORITY_HEADER = "x-stoker-priority"
_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "conflict": 409,
    "request_too_large": 413,
    "overloaded": 429,
    "engine_unavailable": 503,
    "insufficient_memory": 507,
}
_HEADERS_BY_CODE = {
    "invalid_api_key": {"www-authenticate": "Bearer"},
    "overloaded": {"retry-after": "1"},
    "engine_unavailable": {"retry-after": "5"},
    "engine_crashed": {"x-should-retry": "false"},  # SDKs retry a 500, and each retry would cause two more restarts.
    "insufficient_memory": {"x-should-retry": "false"},
    "model_load_failed": {"x-should-retry": "false"},
}


@dataclass(eq=False)
class Endpoint:
    catalog: Catalog
    dialect: Dialect
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await _read_body(request)
            with closing(self.catalog.lease()) as models:
                await _cancel_on_disconnect(self._answer(models, request, body, send), receive)
        except ClientDisconnect:
            pass
        except Exception as failure:
            await error_response(self.dialect, _record_error(failure, scope["context"]))(scope, receive, send)

    async def _answer(self, models: Models, request: Request, body: bytearray, send: Send) -> None:
        route = self.route
        context = request.scope["context"]
        if isinstance(route, JsonRoute):

            def answer() -> bytes:
                decoded, _scheduling = _decode(route, request, body or b"{}")
                call = Call(models, decoded, request.path_params, request.query_params, open_store())
                return msgspec.json.encode(route.handler(call))

            return await _send_json(await _run_when_loaded(answer), request, send)

        handler: Handler | None = None

        def start() -> Completion | bytes:
            nonlocal handler
            handler = handler or route.handler(*_decode(route, request, body), open_store())
            body.clear()  # Free it now, because a reply can take hours.
            return handler.submit(models)

        try:
            # If the client disconnects while the worker thread runs, its result is dropped, which cancels the work.
            started = await _run_when_loaded(start)
        except StokerError as error:
            if not (_streams(handler) and handler.streams_error(error)):
                raise
            await _open_stream(handler, send)
            event = handler.error_event(_record_error(error, context))
            return await send({"type": "http.response.body", "body": event})
        if isinstance(started, bytes):
            return await _send_json(started, request, send)
        assert handler
        with started as completion:
            if _streams(handler):
                return await _stream(handler, completion, context, send)
            async for frame in completion.frames():
                context.observe(completion.model, frame)
                handler.observe(frame)
            reply = await completion
            headers = {"x-stoker-warm": str(reply.usage.cached_tokens)}
            return await _send_json(handler.reply(reply), request, send, headers=headers)


def _streams(handler: Handler | None) -> TypeGuard[StreamingHandler]:
    return isinstance(handler, StreamingHandler) and handler.stream


async def _run_when_loaded(work: Callable[[], T]) -> T:
    """Runs `work` on a worker thread, and again after each load that it needs. Waiting for a load takes no thread."""
    while True:
        try:
            return await asyncio.to_thread(work)
        except NotLoadedError as not_loaded:
            loading = not_loaded.loading
        try:
            await asyncio.wrap_future(loading)
        except ModelError as error:
            raise EngineError(f"The model cannot be loaded: {error}", code="model_load_failed") from None


def _decode(route: Route, request: Request, body: bytes | bytearray) -> tuple[Any, SchedulingOptions]:
    """Also reads the priority and cache salt, which are the same in every dialect."""
    fields = parse_json(body)
    priority = request.headers.get(_PRIORITY_HEADER)
    scheduling = check_scheduling(priority, fields.pop("cache_salt", None), _PRIORITY_HEADER)
    request.scope["context"].priority = scheduling.priority  # Only to label the log line and the metrics.
    return route.body.decode(fields) if route.body else None, scheduling


async def _stream(handler: StreamingHandler, completion: Completion, context: RequestContext, send: Send) -> None:
    model = completion.model
    frames = completion.frames()
    frame = await anext(frames)  # Until the first frame, an error can still set the HTTP status.
    await _open_stream(handler, send)
    sent = False

    async def write(events: bytes) -> None:
        nonlocal sent
        if events:
            sent = True
            await send({"type": "http.response.body", "body": events, "more_body": True})

    async def ping() -> None:
        nonlocal sent
        while True:
            sent = False
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if not sent:
                await write(handler.ping_event(model))

    heartbeat = asyncio.create_task(ping())
    try:
        while True:
            context.observe(model, frame)
            handler.observe(frame)
            events = handler.events(model, frame)
            if frame.last:
                break
            await write(events)
            frame = await anext(frames)
    except Exception as failure:
        events = handler.error_event(_record_error(failure, context))
    finally:
        heartbeat.cancel()
    await send({"type": "http.response.body", "body": events})


async def _open_stream(handler: StreamingHandler, send: Send) -> None:
    headers = Headers({"content-type": handler.stream_type, "cache-control": "no-cache", "x-accel-buffering": "no"})
    await send({"type": "http.response.start", "status": 200, "headers": headers.raw})


async def _send_json(body: bytes, request: Request, send: Send, headers: dict[str, str] | None = None) -> None:
    await Response(body, 200, headers, "application/json")(request.scope, request.receive, send)


def error_response(dialect: Dialect, error: StokerError) -> Response:
    code = error_code(error)
    status = _STATUS_BY_CODE.get(code, 400 if isinstance(error, RequestError) else 500)
    return Response(dialect.error_body(error, status), status, _HEADERS_BY_CODE.get(code), "application/json")


def _record_error(failure: Exception, context: RequestContext) -> StokerError:
    error = public_error(failure)
    context.error_code = error_code(error)
    return error


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB", code="request_too_large")


async def _cancel_on_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Once the body has been read, the only message left to receive is the disconnect."""
    working = asyncio.create_task(work)
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        disconnect.cancel()
