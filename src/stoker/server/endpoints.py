"""Serves one route as plain ASGI, which notices a disconnect at any stage."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from stoker.api.body import parse_json
from stoker.api.dialect import (
    PROGRESS_TYPE,
    Call,
    Dialect,
    GenerationRoute,
    Handler,
    JsonRoute,
    LongHandler,
    Progress,
    Route,
    StreamingHandler,
)
from stoker.api.downloads import Downloads
from stoker.api.forms import FormDecoder
from stoker.api.multipart import Form
from stoker.api.replies import json_line, public_error, warnings_field
from stoker.batches.store import BatchStore
from stoker.errors import EngineError, ModelError, StokerError
from stoker.generation.frames import Frame, Reply
from stoker.generation.output.completion import Completion, has_backlog
from stoker.generation.request.types import SchedulingOptions, check_scheduling
from stoker.request_warnings import collect_warnings, warn
from stoker.server.idempotency import Recordings, read_idempotency
from stoker.server.keys import Key
from stoker.server.models.catalog import Catalog
from stoker.server.models.lease import Lease, NotLoadedError
from stoker.server.rate_limits import RateLimiter
from stoker.server.statuses import error_response
from stoker.server.telemetry import RequestContext
from stoker.server.uploads import FormUpload, Upload, UploadSpace
from stoker.server.workers import Workers
from stoker.sessions.store import SessionStore
from stoker.tasks.turns.store import open_store

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10
EARLY_REPLY_SECONDS = 30  # A `LongHandler`'s reply begins after this time. Proxies often give up after 60 s.
_JOINED_BYTES = 16 << 10  # A stream that has fallen behind catches up with writes of about this size.
_PRIORITY_HEADER = "x-stoker-priority"
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class KeyState:
    """What the requests of one API key share. Each key has its own, so that none can use up another's."""

    def __init__(self, key: Key) -> None:
        self.limiter = RateLimiter(key)
        self.json_space = UploadSpace()
        self.form_space = UploadSpace()
        self.workers = Workers()
        self.recordings = Recordings(self.workers)


@dataclass(eq=False)
class Endpoint:
    catalog: Catalog
    downloads: Downloads
    key_states: Mapping[Key, KeyState]
    dialect: Dialect
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        state = self.key_states[scope["key"]]
        if isinstance(form := self.route.body, FormDecoder):
            upload: Upload = FormUpload(state.form_space, form.max_body_bytes, state.workers)
        else:
            upload = Upload(state.json_space)
        try:
            with closing(upload):
                await upload.read(request)
                idempotency = read_idempotency(request, upload.body)
                store = open_store(scope["key"].name, idempotency)
                respond = partial(self._respond, request, upload, store, state)
                if idempotency is None:
                    await _cancel_on_disconnect(respond(send), receive)
                else:
                    async with state.recordings.join(idempotency, store, respond, scope["context"]) as play:
                        await _cancel_on_disconnect(play(send), receive)
        except ClientDisconnect:
            pass
        except Exception as failure:
            error = _record_error(failure, scope["context"])
            if not scope["context"].head_sent:  # Otherwise, the connection closes before the body is complete.
                await error_response(self.dialect, error)(scope, receive, send)

    async def _respond(
        self, request: Request, upload: Upload, store: SessionStore, state: KeyState, send: Send
    ) -> None:
        route, key = self.route, request.scope["key"]
        with closing(self.catalog.lease(key, needs_room=isinstance(route, GenerationRoute))) as models:
            responder = _Responder(self.dialect, request, upload, store, models, state, send)
            await (responder.call(route, self.downloads) if isinstance(route, JsonRoute) else responder.generate(route))


class _Responder:
    """Runs one request's handler, and sends the response."""

    def __init__(
        self,
        dialect: Dialect,
        request: Request,
        upload: Upload,
        store: SessionStore,
        models: Lease,
        state: KeyState,
        send: Send,
    ) -> None:
        self._dialect = dialect
        self._request = request
        self._key: Key = request.scope["key"]
        self._context: RequestContext = request.scope["context"]
        self._upload = upload
        self._store = store
        self._models = models
        self._limiter = state.limiter
        self._workers = state.workers
        self._send = send

    async def call(self, route: JsonRoute, downloads: Downloads) -> None:
        body = self._upload.body or b"{}"

        @collect_warnings(self._context.warnings)
        def answer() -> bytes | Iterator[bytes] | Progress:
            decoded, _scheduling = self._decode(route, body)
            path, query = self._request.path_params, self._request.query_params
            batches, admin = BatchStore(self._key.name), self._key.admin
            value = route.handler(Call(self._models, decoded, path, query, self._store, batches, downloads, admin))
            value = value | warnings_field() if isinstance(value, dict) else value
            return value if isinstance(value, Iterator | Progress) else msgspec.json.encode(value)

        if isinstance(result := await _run_when_loaded(self._workers, answer), bytes):
            return await self._send_whole(result)
        if isinstance(result, Progress):
            return await self._report(result)
        await self._send_head({"content-type": route.media_type})
        while chunk := await self._workers.run(partial(next, result, b"")):
            await self._send_body(chunk, more=True)
        return await self._send_body(b"")

    async def _report(self, progress: Progress) -> None:
        async with aclosing(progress.reports) as reports:
            last = await anext(reports)  # Until the first report, an error can still set the HTTP status.
            if not progress.stream:
                async for report in reports:
                    last = report
                return await self._send_whole(msgspec.json.encode(last))
            await self._open_stream(PROGRESS_TYPE)
            await self._send_body(json_line(last), more=True)
            try:
                async for report in reports:
                    await self._send_body(json_line(report), more=True)
            except Exception as failure:
                error = _record_error(failure, self._context)
                return await self._send_body(self._dialect.error_body(error, 500) + b"\n")
            return await self._send_body(b"")

    async def generate(self, route: GenerationRoute) -> None:
        handler: Handler | None = None

        @collect_warnings(self._context.warnings)
        def start() -> Completion | bytes:
            nonlocal handler
            handler = handler or route.handler(*self._decode(route, self._upload.body), self._store)
            return handler.submit(self._models)

        with self._limiter.admit():
            try:
                # If the client disconnects while the worker thread runs, its result is dropped, which cancels the work.
                started = await _run_when_loaded(self._workers, start)
            except StokerError as error:
                if not (_streams(handler) and handler.streams_error(error)):
                    raise
                await self._open_stream(handler.stream_type)
                return await self._send_body(handler.error_event(_record_error(error, self._context)))
            if not isinstance(handler, LongHandler):
                self._upload.close()  # Free it now, because a reply can take hours.
            if isinstance(started, bytes):
                return await self._send_whole(started)
            assert handler
            with started as completion:
                self._limiter.charge_for(completion)
                return await (
                    self._stream(handler, completion) if _streams(handler) else self._reply(handler, completion)
                )

    def _decode(self, route: Route, body: bytes | bytearray | Form) -> tuple[Any, SchedulingOptions]:
        """Also reads the priority and cache salt, which are the same in every dialect."""
        if isinstance(body, Form):
            assert isinstance(route.body, FormDecoder)
            fields = route.body.parse(body)
        else:
            fields = parse_json(body)
        priority = self._request.headers.get(_PRIORITY_HEADER)
        scheduling = self._key.restrict(check_scheduling(priority, fields.pop("cache_salt", None), _PRIORITY_HEADER))
        if isinstance(route, GenerationRoute) and priority not in (None, scheduling.priority):
            message = f"{_PRIORITY_HEADER} was lowered to this key's max_priority, {scheduling.priority}"
            warn("lowered_value", _PRIORITY_HEADER, message)
        self._context.priority = scheduling.priority  # Only to label the log line and the metrics.
        return route.body.decode(fields) if route.body else None, scheduling

    def _observe(self, handler: Handler, model: str, frame: Frame) -> None:
        self._context.observe(model, frame)
        handler.observe(frame)

    async def _reply(self, handler: Handler, completion: Completion) -> None:
        async def collect() -> Reply:
            async for frame in completion.frames():
                self._observe(handler, completion.model, frame)
            return await completion

        if isinstance(handler, LongHandler):
            reply, has_begun = await self._keep_alive(handler, collect())
        else:
            reply, has_begun = await collect(), False
        body = await self._workers.run(partial(handler.reply, reply))  # It can hold millions of numbers.
        if has_begun:
            return await self._send_body(body)
        headers = handler.headers(reply.warnings) | {"x-stoker-warm": str(reply.usage.cached_tokens)}
        return await self._send_whole(body, headers)

    async def _keep_alive(self, handler: LongHandler, work: Coroutine[Any, Any, Reply]) -> tuple[Reply, bool]:
        """Begins the response if the work is slow, and adds to it regularly. Also returns whether it has begun."""
        working = asyncio.create_task(work)
        try:
            await asyncio.wait([working], timeout=EARLY_REPLY_SECONDS)
            if not working.done():
                await self._workers.run(handler.check_input)
            if has_begun := not working.done():
                await self._send_head(handler.headers(self._context.warnings) | _UNBUFFERED)
            while not working.done():
                if piece := await self._workers.run(handler.early_bytes):
                    await self._send_body(piece, more=True)
                await asyncio.wait([working], timeout=KEEP_ALIVE_SECONDS)
            return working.result(), has_begun
        finally:
            working.cancel()

    async def _stream(self, handler: StreamingHandler, completion: Completion) -> None:
        model = completion.model
        frames = completion.frames()
        frame = await anext(frames)  # Until the first frame, an error can still set the HTTP status.
        await self._open_stream(handler.stream_type)
        sent = False
        unsent = b""

        async def flush() -> None:
            nonlocal sent, unsent
            if unsent:
                events, unsent, sent = unsent, b"", True
                await self._send_body(events, more=True)

        async def ping() -> None:
            nonlocal sent
            while True:
                sent = False
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if not sent:
                    await self._send_body(handler.ping_event(model), more=True)

        heartbeat = asyncio.create_task(ping())
        try:
            while True:
                self._observe(handler, model, frame)
                events = handler.events(model, frame)
                if frame.last:
                    heartbeat.cancel()
                    await flush()
                    await self._send_body(events)  # With an idempotency key, this stores the turn, and may fail.
                    return
                unsent += events
                if not has_backlog(frames) or len(unsent) >= _JOINED_BYTES:
                    await flush()
                frame = await anext(frames)
        except Exception as failure:
            events = unsent + handler.error_event(_record_error(failure, self._context))
        finally:
            heartbeat.cancel()
        await self._send_body(events)

    async def _open_stream(self, media_type: str) -> None:
        await self._send_head({"content-type": media_type, **_UNBUFFERED})

    async def _send_whole(self, body: bytes, headers: Mapping[str, str] = {}) -> None:
        await self._send_head({"content-type": "application/json", "content-length": str(len(body)), **headers})
        await self._send_body(body)

    async def _send_head(self, headers: Mapping[str, str]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})

    async def _send_body(self, body: bytes, *, more: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _streams(handler: Handler | None) -> TypeGuard[StreamingHandler]:
    return isinstance(handler, StreamingHandler) and handler.stream


async def _run_when_loaded(workers: Workers, work: Callable[[], T]) -> T:
    """Runs `work` on a worker thread, and again after each load that it needs. Waiting for a load takes no thread."""
    while True:
        try:
            return await workers.run(work)
        except NotLoadedError as not_loaded:
            loading = not_loaded.loading
        try:
            await asyncio.wrap_future(loading)
        except ModelError as error:
            raise EngineError(f"The model cannot be loaded: {error}", code="model_load_failed") from None


def _record_error(failure: Exception, context: RequestContext) -> StokerError:
    context.fail(failure)
    error = public_error(failure)
    # Tracebacks hold the request's body in a reference cycle, so large bodies would pile up until a collection.
    failure.__traceback__ = failure.__context__ = failure.__cause__ = None
    return error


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
