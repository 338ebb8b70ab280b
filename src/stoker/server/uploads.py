"""Reads request bodies, within limits on time and space."""

import asyncio
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request

from stoker.api.multipart import Form
from stoker.errors import EngineError, RequestError
from stoker.server.workers import Workers

MAX_BODY_BYTES = 32 << 20
MAX_TOTAL_BYTES = 512 << 20
MAX_FORMS = 64  # A transcription holds its form until it ends, and also has a thread and a few windows of samples.
MAX_TOTAL_FORM_BYTES = 4 << 30
STALL_TIMEOUT = 30
_MIN_BYTES_PER_SECOND = 1 << 10
_SMALL_BODY_BYTES = 1 << 20


@dataclass
class UploadSpace:
    """Counts an API key's JSON bodies, or its forms, while they are held. Only the event loop changes it."""

    used: int = 0  # In bytes.
    count: int = 0


class Upload:
    """One request's body, in memory. It counts against `space` until it is closed."""

    def __init__(self, space: UploadSpace) -> None:
        self.body: bytearray | Form = bytearray()
        self._space = space
        self._max_bytes, self._max_total_bytes = MAX_BODY_BYTES, MAX_TOTAL_BYTES
        self._size = 0
        self._closed = False
        space.count += 1

    async def read(self, request: Request) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        self._begin(request)
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(STALL_TIMEOUT) as timeout:
                async for chunk in request.stream():
                    self._count(len(chunk))
                    await self._add(chunk)
                    # The minimum rate ends an upload that sends a byte now and then.
                    timeout.reschedule(min(clock(), started + self._size / _MIN_BYTES_PER_SECOND) + STALL_TIMEOUT)
        except TimeoutError:
            raise RequestError("The request body stopped, or arrived too slowly", code="request_timeout") from None

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._space.used -= self._size
            self._space.count -= 1
            self.body = bytearray()  # A worker thread may still be reading the old one.

    def _begin(self, request: Request) -> None:
        """Runs before the first chunk is read."""

    async def _add(self, chunk: bytes) -> None:
        assert isinstance(self.body, bytearray)
        self.body += chunk

    def _count(self, added: int) -> None:
        self._check_size(size := self._size + added)
        # Large bodies get only half of the space, so that they cannot keep the usual ones out.
        limit = self._max_total_bytes if size <= _SMALL_BODY_BYTES else self._max_total_bytes // 2
        if added and self._space.used + added > limit:
            raise EngineError("Other requests' bodies fill the space for them; try again shortly", code="overloaded")
        self._space.used += added
        self._size = size

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RequestError(f"The request body is over {self._max_bytes >> 20} MiB", code="request_too_large")


class FormUpload(Upload):
    """A body that is a form. Unless it is small, it is on disk."""

    def __init__(self, space: UploadSpace, max_bytes: int, workers: Workers) -> None:
        super().__init__(space)
        self._max_bytes, self._max_total_bytes = max_bytes, MAX_TOTAL_FORM_BYTES
        self._workers = workers

    async def read(self, request: Request) -> None:
        await super().read(request)
        assert isinstance(self.body, Form)
        self.body.finish()

    def _begin(self, request: Request) -> None:
        if self._space.count > MAX_FORMS:
            message = f"{MAX_FORMS} requests with files are running, which is the limit; try again shortly"
            raise EngineError(message, code="overloaded")
        self.body = Form(request.headers.get("content-type"))

    async def _add(self, chunk: bytes) -> None:
        assert isinstance(self.body, Form)
        await self._workers.run(partial(self.body.write, chunk))
