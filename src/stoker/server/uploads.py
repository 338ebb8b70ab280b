"""Reads request bodies, within limits on time and memory."""

import asyncio
from dataclasses import dataclass, field

from starlette.requests import Request

from stoker.errors import EngineError, RequestError

MAX_BODY_BYTES = 32 << 20
MAX_TOTAL_BYTES = 512 << 20
STALL_TIMEOUT = 30
_MIN_BYTES_PER_SECOND = 1 << 10
_SMALL_BODY_BYTES = 1 << 20


@dataclass
class UploadMemory:
    """The bodies that one API key has sent and that are still held. Only the event loop changes it."""

    max_count: int | None = None
    used: int = 0  # In bytes.
    uploads: "set[Upload]" = field(default_factory=set)


class Upload:
    """One request's body. It counts against `memory` until it is closed."""

    def __init__(self, memory: UploadMemory, max_bytes: int | None = None) -> None:
        self.body = bytearray()
        self._memory = memory
        self._max_bytes = max_bytes or MAX_BODY_BYTES

    async def read(self, request: Request) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        if len(self._memory.uploads) == self._memory.max_count:
            message = f"{self._memory.max_count} such requests are running, which is the limit; try again shortly"
            raise EngineError(message, code="overloaded")
        self._memory.uploads.add(self)
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(STALL_TIMEOUT) as timeout:
                async for chunk in request.stream():
                    self._add(chunk)
                    # The minimum rate ends an upload that sends a byte now and then.
                    timeout.reschedule(min(clock(), started + len(self.body) / _MIN_BYTES_PER_SECOND) + STALL_TIMEOUT)
        except TimeoutError:
            raise RequestError("The request body stopped, or arrived too slowly", code="request_timeout") from None

    def close(self) -> None:
        self._memory.uploads.discard(self)
        self._memory.used -= len(self.body)
        self.body = bytearray()  # A worker thread may still be reading the old one.

    def _add(self, chunk: bytes) -> None:
        size = len(self.body) + len(chunk)
        self._check_size(size)
        # Large bodies get only half of the memory, so that they cannot keep the usual ones out.
        limit = MAX_TOTAL_BYTES if size <= _SMALL_BODY_BYTES else MAX_TOTAL_BYTES // 2
        if chunk and self._memory.used + len(chunk) > limit:
            raise EngineError("Other requests' bodies fill the memory for them; try again shortly", code="overloaded")
        self._memory.used += len(chunk)
        self.body += chunk

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RequestError(f"The request body is over {self._max_bytes >> 20} MiB", code="request_too_large")
