"""Runs a request with an Idempotency-Key once, and gives every retry the same response."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import xxhash
from starlette.requests import Request
from starlette.types import Message, Send

from stoker.api.multipart import Form
from stoker.errors import RequestError
from stoker.server.telemetry import RequestContext
from stoker.server.workers import Workers
from stoker.sessions.idempotency import IDEMPOTENCY_HEADER, key_reused
from stoker.sessions.records import Idempotency, SavedReply
from stoker.sessions.store import SessionStore

Respond = Callable[[Send], Coroutine[Any, Any, None]]

MAX_SAVED_BYTES = 16 << 20  # Compressed. Writing a reply takes several copies of it.
_MAX_KEY_LENGTH = 255
_PIECE_BYTES = 1 << 20
_REPLAYED = (b"idempotent-replayed", b"true")


def read_idempotency(request: Request, body: bytearray | Form) -> Idempotency | None:
    key = request.headers.get(IDEMPOTENCY_HEADER)
    if key is None or request.method in ("GET", "HEAD"):
        return None
    if not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise RequestError(
            f"{IDEMPOTENCY_HEADER} must have 1 to {_MAX_KEY_LENGTH} characters", param=IDEMPOTENCY_HEADER
        )
    digest = xxhash.xxh3_128(repr((request.method, request.scope["path"], request.scope["query_string"])).encode())
    digest.update(body.digest() if isinstance(body, Form) else body)
    return Idempotency(key, digest.hexdigest())


class Recordings:
    """The responses that are being produced under one API key's idempotency keys. Only the event loop uses it."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._by_key: dict[str, _Recording] = {}

    @asynccontextmanager
    async def join(
        self, idempotency: Idempotency, store: SessionStore, respond: Respond, context: RequestContext
    ) -> AsyncIterator[Respond]:
        """Yields a function that sends the response. The first request stays in here until the response is complete."""
        if recording := self._by_key.get(idempotency.key):
            if recording.idempotency != idempotency:
                raise key_reused()
            yield partial(recording.play, is_retry=True)
            return
        recording = self._by_key[idempotency.key] = _Recording(idempotency, store, respond, context, self._workers)
        recording.task.add_done_callback(lambda _task: self._by_key.pop(idempotency.key))
        yield partial(recording.play, is_retry=False)
        await asyncio.shield(recording.task)  # A shutdown waits for this request, and so for the reply.


class _Recording:
    """A response that is produced apart from any connection, so that it survives a disconnect.

    It comes from the store if an earlier request has saved it. Otherwise `respond` makes it, and it is saved before its
    last message can be sent. A failure is not saved, so a retry runs the request again.
    """

    def __init__(
        self, idempotency: Idempotency, store: SessionStore, respond: Respond, context: RequestContext, workers: Workers
    ) -> None:
        self.idempotency = idempotency
        self._store = store
        self._context = context
        self._workers = workers
        self._status = 0
        self._headers: list[tuple[bytes, bytes]] = []
        self._body: bytes | bytearray = bytearray()
        self._changed = asyncio.Event()
        self._from_store = False
        self.task = asyncio.create_task(self._produce(respond))
        self.task.add_done_callback(lambda _task: self._changed.set())

    async def play(self, send: Send, *, is_retry: bool) -> None:
        """Sends the response from its start, as it is produced. Raises the error that prevented it, if any."""
        await self._has_more_than(0)  # The head waits for the body, so that a failure to save can still set the status.
        headers = [*self._headers, _REPLAYED] if is_retry or self._from_store else self._headers
        await send({"type": "http.response.start", "status": self._status, "headers": headers})
        sent = 0
        while await self._has_more_than(sent):
            piece = bytes(self._body[sent : sent + _PIECE_BYTES])
            sent += len(piece)
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def _has_more_than(self, size: int) -> bool:
        """Waits until the body is longer than `size`, or complete."""
        while len(self._body) == size:
            if self.task.done():
                self.task.result()
                return False
            self._changed.clear()
            await self._changed.wait()
        return True

    async def _produce(self, respond: Respond) -> None:
        if saved := await self._workers.run(self._store.saved_reply):
            self._from_store, self._status = True, saved.status
            self._headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in saved.headers]
            self._body = await self._workers.run(partial(zlib.decompress, saved.body))
        else:
            await respond(self._record)

    async def _record(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, self._headers = message["status"], message["headers"]
            return
        if not message.get("more_body") and not self._context.error_code:
            await self._workers.run(partial(self._save, message["body"]))
        self._body += message["body"]
        self._changed.set()

    def _save(self, last_piece: bytes) -> None:
        """The body is compressed, because a stream repeats the same fields in every event."""
        deflater = zlib.compressobj(level=1)
        body = deflater.compress(self._body) + deflater.compress(last_piece) + deflater.flush()
        if len(body) > MAX_SAVED_BYTES:
            message = f"This reply is too large to save for retries; send the request without {IDEMPOTENCY_HEADER}"
            raise RequestError(message, param=IDEMPOTENCY_HEADER, code="reply_too_large")
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in self._headers]
        self._store.save_reply(SavedReply(self._status, headers, body))
