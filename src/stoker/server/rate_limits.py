"""Enforces an API key's limits on running requests and on tokens."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from stoker.errors import RequestError, StokerError
from stoker.generation.output.completion import Completion
from stoker.server.keys import Key


class RateLimitError(RequestError):
    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message, code="rate_limit_exceeded")
        self.retry_after = retry_after


class RateLimiter:
    """Counts one key's running requests and tokens. Only the event loop uses it.

    Tokens come from a bucket that holds one minute's allowance. A reply is never cut, so the bucket can go into debt.
    """

    def __init__(self, key: Key) -> None:
        self._key = key
        self._running = 0
        self._full_at = -math.inf  # The time at which the bucket will have refilled.
        self._charging: set[asyncio.Task[None]] = set()  # The loop holds only weak references to tasks.

    @contextmanager
    def admit(self) -> Iterator[None]:
        key = self._key
        if (wait := self._full_at - 60 - monotonic()) > 0:
            seconds = math.ceil(wait)
            message = f"The key {key.name} has used its tokens_per_minute of {key.tokens_per_minute}"
            raise RateLimitError(f"{message}; try again in {seconds} s", seconds)
        if self._running == key.max_running:
            raise RateLimitError(f"The key {key.name} has reached its max_running of {key.max_running} requests", 1)
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def charge(self, tokens: int) -> None:
        if self._key.tokens_per_minute:
            self._full_at = max(self._full_at, monotonic()) + 60 * tokens / self._key.tokens_per_minute

    def charge_for(self, completion: Completion) -> None:
        """Charges tokens as they are generated, even if the client reads them late or never."""

        async def charge_frames() -> None:
            charged = 0
            with suppress(StokerError):
                async for frame in completion.frames():
                    tokens = frame.usage.prompt_tokens + frame.usage.completion_tokens
                    self.charge(tokens - charged)
                    charged = tokens

        if self._key.tokens_per_minute:
            self._charging.add(task := asyncio.create_task(charge_frames()))
            task.add_done_callback(self._charging.discard)
