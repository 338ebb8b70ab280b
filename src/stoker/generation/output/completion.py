"""`Completion`, the handle on a reply in progress, and the frame log that it reads."""

import asyncio
import builtins
import copy
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from stoker.errors import StokerError
from stoker.generation.frames import Frame, Parsed, Reply, Segment, aggregate
from stoker.system import wait_for

T = TypeVar("T")


class FrameLog:
    """An append-only list of frames, on which any thread or event loop can wait."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.done = False
        self._error: StokerError | None = None
        self._lock = threading.Lock()
        self._waiters: list[Callable[[], object]] = []
        self._done_waiters: list[Callable[[], object]] = []

    def cancel(self) -> None:
        """Stops the work that feeds the log."""

    def append(self, frame: Frame) -> None:
        with self._lock:
            self.frames.append(frame)
            self.done = frame.last
            self._wake()

    def fail(self, error: StokerError) -> None:
        self.cancel()
        with self._lock:
            if not self.done:
                self._error = copy.copy(error)  # The original's traceback would keep a model or its input alive.
                self.done = True
                self._wake()

    def frame(self, index: int) -> Frame | None:
        """Waits for the frame at `index`. Returns None after the last."""
        if not self._ready(index):
            arrived = threading.Event()
            self._notify(index, arrived.set)
            wait_for(arrived)
        return self._get(index)

    async def frame_async(self, index: int) -> Frame | None:
        if not self._ready(index):
            arrived = asyncio.get_running_loop().create_future()
            self._notify(index, partial(_resolve_from_any_thread, arrived))
            await arrived
        return self._get(index)

    def on_done(self, wake: Callable[[], object]) -> None:
        """Calls `wake` once the log is done. It runs under the log's lock on any thread, so it must only signal."""
        with self._lock:
            if self.done:
                wake()
            else:
                self._done_waiters.append(wake)

    def _ready(self, index: int) -> bool:
        return index < len(self.frames) or self.done

    def _get(self, index: int) -> Frame | None:
        if index < len(self.frames):
            return self.frames[index]
        if self._error:
            raise copy.copy(self._error)  # a stored traceback would keep its readers alive
        return None

    def _notify(self, index: int, wake: Callable[[], object]) -> None:
        with self._lock:
            if self._ready(index):
                wake()
            else:
                self._waiters.append(wake)

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop()()
        while self.done and self._done_waiters:
            self._done_waiters.pop()()

    def __repr__(self) -> str:
        state = "failed" if self._error else "done" if self.done else "running"
        return f"{state}, {self.frames[-1].usage.completion_tokens if self.frames else 0} tokens"


def _resolve_from_any_thread(future: asyncio.Future[None]) -> None:
    try:
        future.get_loop().call_soon_threadsafe(_resolve, future)
    except RuntimeError:  # The waiter's event loop has closed.
        return


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.cancelled():
        future.set_result(None)


class Stream(Generic[T]):
    """An iterator and async iterator over a completion, from its start."""

    def __init__(self, log: FrameLog, select: Callable[[Frame], Iterable[T]], owner: object = None) -> None:
        self._log = log
        self._select = select
        self._owner = owner  # kept alive, since dropping it would stop the work
        self._next_frame = 0
        self._items: deque[T] = deque()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._items:
            try:
                frame = self._log.frame(self._next_frame)
            except BaseException:  # such as Ctrl-C
                self._log.cancel()
                raise
            if not self._take(frame):
                raise StopIteration
        return self._items.popleft()

    async def __anext__(self) -> T:
        while not self._items:
            try:
                frame = await self._log.frame_async(self._next_frame)
            except BaseException:  # such as the task's cancellation
                self._log.cancel()
                raise
            if not self._take(frame):
                raise StopAsyncIteration
        return self._items.popleft()

    def __repr__(self) -> str:
        return f"<Stream: {self._log!r}>"

    def _take(self, frame: Frame | None) -> bool:
        if frame is not None:
            self._next_frame += 1
            self._items.extend(self._select(frame))
        return frame is not None


def has_backlog(frames: Stream[Frame]) -> bool:
    """Returns whether the next frame has arrived already. It is not a method, because `Stream` is public."""
    return frames._next_frame < len(frames._log.frames)


class Completion(Generic[Parsed]):
    """A reply in progress. Iterate it for token ids, or await it. Cancelling, closing or dropping it stops the work.

    `tokens`, `bytes` and `strings` follow the first choice; `frames` and `result` have them all.
    """

    def __init__(self, log: FrameLog, model: str, owner: object) -> None:
        self._log = log
        self.model = model
        self._owner = owner  # kept alive, since dropping it would end the engine
        self._tokens = Stream(log, _token_ids)
        self._parse: Callable[[str], Any] | None = None
        self._done: threading.Event | None = None

    def tokens(self) -> Stream[int]:
        """Yields every generated id, including the one that ended the reply."""
        return Stream(self._log, _token_ids, self)

    def bytes(self) -> Stream[builtins.bytes]:
        """Yields the text's raw bytes, which may end inside a character."""
        return Stream(self._log, lambda frame: (d.data for d in frame.choices if d.data and not d.index), self)

    def strings(self) -> Stream[str]:
        """Yields the text in whole characters."""
        return Stream(self._log, lambda frame: (d.text for d in frame.choices if d.text and not d.index), self)

    def segments(self) -> Stream[Segment]:
        """Yields a transcript's segments, in order."""
        return Stream(self._log, lambda frame: (one for delta in frame.choices for one in delta.segments), self)

    def frames(self) -> Stream[Frame]:
        """Yields every update, with all choices and the usage so far."""
        return Stream(self._log, lambda frame: (frame,), self)

    def result(self, timeout: float | None = None) -> Reply[Parsed]:
        """Waits for the whole reply, including the part already read.

        After `timeout` seconds it raises TimeoutError. The work goes on, so it can be called again.
        """
        if timeout is not None:
            self._wait(timeout)
        return aggregate(self.model, list(self.frames()), self._parse)

    def _wait(self, timeout: float) -> None:
        if (done := self._done) is None:  # One event serves every call, so polling adds no waiters.
            done = self._done = threading.Event()
            self._log.on_done(done.set)
        try:
            finished = wait_for(done, timeout)
        except BaseException:  # such as Ctrl-C
            self.cancel()
            raise
        if not finished:
            raise TimeoutError(f"The reply is not finished after {timeout} s")

    def __await__(self) -> Generator[Any, None, Reply[Parsed]]:
        return self._result_async().__await__()

    async def _result_async(self) -> Reply[Parsed]:
        return aggregate(self.model, [frame async for frame in self.frames()], self._parse)

    def __repr__(self) -> str:
        return f"<Completion of {self.model}: {self._log!r}>"

    def cancel(self) -> None:
        """Stops the work. The output so far stays readable, and finishes as `aborted`."""
        self._log.cancel()

    close = __del__ = cancel

    async def aclose(self) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        return next(self._tokens)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        return await anext(self._tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


def on_done(completion: Completion, wake: Callable[[], object]) -> None:
    """See `FrameLog.on_done`. Like the next function, it is not a method, because `Completion` is public."""
    completion._log.on_done(wake)


def with_parser(completion: Completion, parse: Callable[[str], Any] | None) -> Completion:
    completion._parse = parse
    return completion


def _token_ids(frame: Frame) -> Iterable[int]:
    return (token for delta in frame.choices if not delta.index for token in delta.token_ids)
