"""Runs a request with an Idempotency-Key once, and gives every retry the same response."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import xxhash
from starlette.requests import Request
from starlette.types import Message, Send

from stoker.errors import RequestError
from stoker.server.telemetry import RequestContext
from stoker.server.workers import run_on_worker
from stoker.sessions.idempotency import key_reused
from stoker.sessions.records import Idempotency, SavedReply
from stoker.sessions.store import SessionStore

Respond = Callable[[Send], Coroutine[Any, Any, None]]

_HEADER = "Idempotency-Key"
_MAX_KEY_LENGTH = 255
_REPLAYED = (b"idempotent-replayed", b"true")


def read_idempotency(request: Request, body: bytearray) -> Idempotency | None:
    key = request.headers.get(_HEADER)
    if key is None or request.method in ("GET", "HEAD"):
        return None
    if not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise RequestError(f"{_HEADER} must have 1 to {_MAX_KEY_LENGTH} characters", param=_HEADER)
    digest = xxhash.xxh3_128(repr((request.method, request.scope["path"], request.scope["query_string"])).encode())
    digest.update(body)
    return Idempotency(key, digest.hexdigest())


class Recordings:
    """The responses that are being produced under an idempotency key. Only the event loop uses it."""

    def __init__(self) -> None:
        self._by_key: dict[tuple[str, str], _Recording] = {}

    @asynccontextmanager
    async def join(
        self, request: Request, idempotency: Idempotency, store: SessionStore, respond: Respond
    ) -> AsyncIterator[Respond]:
        """Yields a function that sends the response. The first request stays in here until the response is complete."""
        owner_and_key = request.scope["key"].name, idempotency.key
        if recording := self._by_key.get(owner_and_key):
            if recording.idempotency != idempotency:
                raise key_reused()
            yield partial(recording.play, is_retry=True)
            return
        recording = self._by_key[owner_and_key] = _Recording(idempotency, store, respond, request.scope["context"])
        recording.task.add_done_callback(lambda _task: self._by_key.pop(owner_and_key))
        yield partial(recording.play, is_retry=False)
        await asyncio.shield(recording.task)  # A shutdown waits for this request, and so for the reply.


class _Recording:
    """A response that is produced apart from any connection, so that it survives a disconnect.

    It comes from the store if an earlier request has saved it. Otherwise `respond` makes it, and it is saved before its
    last message can be sent. A failure is not saved, so a retry runs the request again.
    """

    def __init__(
        self, idempotency: Idempotency, store: SessionStore, respond: Respond, context: RequestContext
    ) -> None:
        self.idempotency = idempotency
        self._store = store
        self._context = context
        self._head: Message | None = None
        self._messages: list[Message] = []
        self._changed = asyncio.Event()
        self._from_store = False
        self.task = asyncio.create_task(self._produce(respond))
        self.task.add_done_callback(lambda _task: self._changed.set())

    async def play(self, send: Send, *, is_retry: bool) -> None:
        """Sends the response from its start, as it is produced. Raises the error that prevented it, if any."""
        sent = 0
        while sent < len(self._messages) or not self.task.done():
            if sent == len(self._messages):
                self._changed.clear()
                await self._changed.wait()
                continue
            message = self._messages[sent]
            if not sent and (is_retry or self._from_store):
                message = {**message, "headers": [*message["headers"], _REPLAYED]}
            await send(message)
            sent += 1
        self.task.result()

    async def _produce(self, respond: Respond) -> None:
        if (saved := await run_on_worker(self._store.saved_reply)) is None:
            return await respond(self._record)
        self._from_store = True
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in saved.headers]
        self._messages.append({"type": "http.response.start", "status": saved.status, "headers": headers})
        self._messages.append({"type": "http.response.body", "body": saved.body})
        return None

    async def _record(self, message: Message) -> None:
        if self._head is None:  # It waits for the body, so that a failure to save can still set the status.
            self._head = message
            return
        new = [message] if self._messages else [self._head, message]
        if not message.get("more_body") and not self._context.error_code:
            await run_on_worker(partial(self._save, self._messages + new))
        self._messages += new
        self._changed.set()

    def _save(self, messages: list[Message]) -> None:
        head, *parts = messages
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in head["headers"]]
        self._store.save_reply(SavedReply(head["status"], headers, b"".join(part["body"] for part in parts)))
