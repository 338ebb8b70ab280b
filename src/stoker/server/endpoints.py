"""A dialect's routes as plain ASGI, which sees a client leave at any stage, streamed or not."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, TypeGuard, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.api.dialect import Call, Dialect, Exchange, Generating, Models, Query, StreamableExchange, read_fields
from stoker.errors import EngineError, ModelError, RequestError, StokerError
from stoker.generation.frames import Frame
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions, check_scheduling
from stoker.server.access_log import Visit
from stoker.server.failures import code_of, error_response, shown
from stoker.server.models.catalog import Catalog, NotLoadedError

T = TypeVar("T")

MAX_BODY_BYTES = 32 << 20
KEEP_ALIVE_SECONDS = 10
_PRIORITY_HEADER = "x-stoker-priority"


class Endpoint:
    def __init__(self, catalog: Catalog, dialect: Dialect, route: Generating | Query) -> None:
        self._catalog = catalog
        self._dialect = dialect
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await _read_body(request)
            with closing(self._catalog.lease()) as models:
                await _unless_client_leaves(self._answer(models, request, body, send), receive)
        except ClientDisconnect:
            pass
        except Exception as failure:
            await error_response(self._dialect, _noted(failure, scope["visit"]))(scope, receive, send)

    async def _answer(self, models: Models, request: Request, body: bytearray, send: Send) -> None:
        route, visit = self._route, request.scope["visit"]
        if isinstance(route, Query):

            def answer() -> bytes:
                fields, scheduling = _read_fields(request, body or b"{}")
                call = Call(models, fields, scheduling, request.path_params, request.query_params)
                return msgspec.json.encode(route.answer(call))

            return await _send_json(await _once_loaded(answer), request, send)

        exchange: Exchange | None = None

        def start() -> tuple[Exchange, Completion | bytes | StokerError]:
            nonlocal exchange
            exchange = exchange or route.exchange(*_read_fields(request, body))
            body.clear()  # a reply can take hours
            return exchange, _start(exchange, models)

        # If the client leaves while the worker thread runs, dropping its result stops the work.
        exchange, started = await _once_loaded(start)
        if isinstance(started, bytes):
            return await _send_json(started, request, send)
        if isinstance(started, StokerError):
            assert _streams(exchange)
            await _open_stream(exchange, send)
            return await send({"type": "http.response.body", "body": exchange.error_event(_noted(started, visit))})
        with started as completion:
            if _streams(exchange):
                return await _stream(exchange, completion, visit, send)
            async for frame in completion.frames():
                visit.observe(completion.model, frame)
                exchange.observe(frame)
            reply = await completion
            headers = {"x-stoker-warm": str(reply.usage.cached_tokens)}
            return await _send_json(exchange.reply(reply), request, send, headers=headers)


def _streams(exchange: Exchange) -> TypeGuard[StreamableExchange]:
    return isinstance(exchange, StreamableExchange) and exchange.stream


def _start(exchange: Exchange, models: Models) -> Completion | bytes | StokerError:
    try:
        return exchange.at_once(models) or exchange.submit(models)
    except StokerError as error:
        if _streams(exchange) and exchange.streams_refusal(error):
            return error
        raise


async def _once_loaded(work: Callable[[], T]) -> T:
    """Run it on a worker thread. Waiting for a model takes none, so any number of requests can."""
    while True:
        try:
            return await asyncio.to_thread(work)
        except NotLoadedError as absence:
            loading = absence.loading
        try:
            await asyncio.wrap_future(loading)
        except ModelError as error:
            raise EngineError(f"The model cannot be loaded: {error}", code="model_load_failed") from None


def _read_fields(request: Request, body: bytes | bytearray) -> tuple[dict[str, Any], SchedulingOptions]:
    """Every dialect gives the priority and cache salt in the same way, so they are read here."""
    fields, priority = read_fields(body), request.headers.get(_PRIORITY_HEADER)
    scheduling = check_scheduling(priority, fields.pop("cache_salt", None), _PRIORITY_HEADER)
    request.scope["visit"].priority = scheduling.priority  # Only to label the log line and the metrics.
    return fields, scheduling


async def _stream(exchange: StreamableExchange, completion: Completion, visit: Visit, send: Send) -> None:
    model, frames = completion.model, completion.frames()
    frame = await anext(frames)  # up to here, a refusal can still be a status code
    await _open_stream(exchange, send)
    sent = False

    async def write(events: bytes) -> None:
        nonlocal sent
        if events:
            sent = True
            await send({"type": "http.response.body", "body": events, "more_body": True})

    def observe(frame: Frame) -> None:
        visit.observe(model, frame)
        exchange.observe(frame)

    async def keep_alive() -> None:
        nonlocal sent
        while True:
            sent = False
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if not sent:
                await write(exchange.keep_alive(model))

    pulse = asyncio.create_task(keep_alive())
    try:
        observe(frame)
        while not frame.last:
            await write(exchange.events(model, frame))
            observe(frame := await anext(frames))
        ending = exchange.events(model, frame)
    except Exception as failure:
        ending = exchange.error_event(_noted(failure, visit))
    finally:
        pulse.cancel()
    await send({"type": "http.response.body", "body": ending})


async def _open_stream(exchange: StreamableExchange, send: Send) -> None:
    headers = [
        (b"content-type", exchange.stream_type.encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _send_json(body: bytes, request: Request, send: Send, headers: dict[str, str] | None = None) -> None:
    await Response(body, 200, headers, "application/json")(request.scope, request.receive, send)


def _noted(failure: Exception, visit: Visit) -> StokerError:
    error = shown(failure)
    visit.error_code = code_of(error)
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


async def _unless_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Once the body has been read, the only message left to receive is the disconnect."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()
