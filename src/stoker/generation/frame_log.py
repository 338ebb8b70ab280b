"""A reply's frames so far, which any thread or task can wait on."""

import asyncio
import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stoker.errors import StokerError
from stoker.generation.frames import Frame


class FrameLog:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.done = False
        self._error: StokerError | None = None
        self._lock = threading.Lock()
        self._waiters: list[Callable[[], object]] = []

    def cancel(self) -> None:
        """Stop whatever work feeds the log."""

    def append(self, frame: Frame) -> None:
        with self._lock:
            self.frames.append(frame)
            self.done = frame.last
            self._wake()

    def fail(self, error: StokerError) -> None:
        self.cancel()
        with self._lock:
            if not self.done:
                self._error, self.done = error, True
                self._wake()

    def frame(self, index: int) -> Frame | None:
        """Wait for this frame. None means that there are no more."""
        if not self._has(index):
            arrived = threading.Event()
            self._notify(index, arrived.set)
            arrived.wait()
        return self._get(index)

    async def frame_async(self, index: int) -> Frame | None:
        if not self._has(index):
            arrived = asyncio.Event()
            self._notify(index, partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set))
            await arrived.wait()
        return self._get(index)

    def _has(self, index: int) -> bool:
        return index < len(self.frames) or self.done

    def _get(self, index: int) -> Frame | None:
        if index < len(self.frames):
            return self.frames[index]
        if self._error:
            raise copy.copy(self._error)  # a stored traceback would keep its readers alive
        return None

    def _notify(self, index: int, wake: Callable[[], object]) -> None:
        with self._lock:
            if self._has(index):
                wake()
            else:
                self._waiters.append(wake)

    def _wake(self) -> None:
        while self._waiters:
            with suppress(RuntimeError):  # the waiter's event loop has closed
                self._waiters.pop()()
