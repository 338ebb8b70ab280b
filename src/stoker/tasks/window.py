"""Runs a job for each item of an iterable, a bounded number at a time, and yields the results in order."""

import math
from collections.abc import Callable, Generator, Iterable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, TypeGuard, TypeVar

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, StokerError
from stoker.generation.output.completion import Completion, on_done
from stoker.options import EngineOptions

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_HELD = 8192  # items that have been read and not yet yielded, which pile up behind a slow one
_WAIT_SECONDS = 0.1  # A short wait keeps a progress line current, and lets Ctrl-C through on Windows.


class Job(NamedTuple, Generic[Result]):
    """One item's work. `finish` is called once the completion is done."""

    completion: Completion
    finish: Callable[[], Result]


def window_width(engine: Supervisor, choices: int = 1) -> int:
    """Returns how many jobs of `choices` choices to keep in flight: twice what the engines run, so none runs dry."""
    return 2 * running_capacity(engine, choices)


def running_capacity(engine: Supervisor, choices: int = 1) -> int:
    """Returns how many jobs of `choices` choices the engines run at once."""
    running = engine.connect().max_running or EngineOptions().max_running
    return math.ceil(running / choices) * max(1, len(engine.loads))


def in_order(
    items: Iterable[Item],
    submit: Callable[[Item], Job[Result]],
    width: int,
    on_wait: Callable[[int], object] = lambda finished: None,
) -> Generator[tuple[Item, Result | StokerError], None, None]:
    """Yields each item with its result, or with the StokerError that `submit` or `finish` raised for it.

    Up to `width` jobs run at once. `on_wait` gets the number of finished items before each wait. If the iterable
    raises or the engine is gone, that error follows the earlier items' results. Closing the generator cancels the
    jobs. Everything runs on the caller's thread, so the iterable may be one that belongs to it, such as a cursor.
    """
    window = _Window(items, submit, width)
    try:
        while True:
            window.collect()
            window.fill()
            if window.yielded in window.results:
                item, result = window.results.pop(window.yielded)
                if _ends_the_loop(result):
                    raise result
                window.yielded += 1
                yield item, result
            elif window.running:
                on_wait(window.yielded + len(window.results))
                window.collect(wait=True)
            elif window.source_error:
                raise window.source_error
            else:
                return
    finally:
        for _, job in window.running.values():
            job.completion.cancel()


def _ends_the_loop(result: object) -> TypeGuard[EngineError]:
    """Such an error is not the item's own, and every later item would get it too."""
    return isinstance(result, EngineError) and result.code in ("engine_unavailable", "overloaded")


class _Window(Generic[Item, Result]):
    def __init__(self, items: Iterable[Item], submit: Callable[[Item], Job[Result]], width: int) -> None:
        self.running: dict[int, tuple[Item, Job[Result]]] = {}
        self.results: dict[int, tuple[Item, Result | StokerError]] = {}
        self.yielded = 0
        self.source_error: Exception | None = None
        self._items = enumerate(items)
        self._submit = submit
        self._width = width
        self._exhausted = False
        self._next: tuple[int, Item] | None = None  # It has been read, but the engine's queue was full.
        self._done: SimpleQueue[int] = SimpleQueue()  # the indices of jobs whose completions are done

    def fill(self) -> None:
        """Starts jobs. Once the next result is ready, this returns, so that a slow iterable does not delay it."""
        while len(self.running) < self._width and len(self.running) + len(self.results) < max(MAX_HELD, self._width):
            if not self._start_next():
                return
            self.collect()
            if self.yielded in self.results:
                return

    def collect(self, *, wait: bool = False) -> None:
        """Finishes the jobs that are done. With `wait`, this first waits briefly for a completion."""
        while wait or not self._done.empty():
            try:
                index = self._done.get(timeout=_WAIT_SECONDS)
            except Empty:
                return
            wait = False
            self._finish(index)

    def _start_next(self) -> bool:
        if not (entry := self._next or self._read()):
            return False
        self._next = None
        index, item = entry
        try:
            job = self._submit(item)
        except StokerError as error:
            if isinstance(error, EngineError) and error.code == "overloaded" and self.running:
                self._next = entry
                return False
            self.results[index] = item, error
            self._exhausted = _ends_the_loop(error)
            return True
        self.running[index] = item, job
        on_done(job.completion, partial(self._done.put, index))
        return True

    def _read(self) -> tuple[int, Item] | None:
        entry = None
        try:
            entry = None if self._exhausted else next(self._items, None)
        except Exception as error:
            self.source_error = error
        self._exhausted = entry is None
        return entry

    def _finish(self, index: int) -> None:
        item, job = self.running.pop(index)
        try:
            self.results[index] = item, job.finish()
        except StokerError as error:
            self.results[index] = item, error
