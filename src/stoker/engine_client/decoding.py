"""Runs the consumers of outputs on a few threads, so that one request's heavy output does not delay the others'."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from stoker.engine_client.recovery import OutputConsumer
from stoker.engine_client.threads import THREAD_PREFIX
from stoker.errors import EngineError
from stoker.protocol.output import EngineOutput

log = logging.getLogger(__name__)

_THREADS = 4  # They share the GIL, so more would make each wait longer for it.


class OutputQueue:
    """Queues the calls to a consumer, which one thread of the pool at a time runs in order."""

    def __init__(self, consumer: OutputConsumer, schedule: Callable[["OutputQueue"], None]) -> None:
        self._consumer = consumer
        self._schedule = schedule
        self._items: deque[EngineOutput | EngineError] = deque()  # The queue is scheduled as long as it has any.
        self._lock = threading.Lock()

    def on_output(self, output: EngineOutput) -> None:
        self._put(output)

    def fail(self, error: EngineError) -> None:
        self._put(error)

    def deliver_next(self) -> None:
        item = self._items[0]
        try:
            if isinstance(item, EngineError):
                self._consumer.fail(item)
            else:
                self._consumer.on_output(item)
        except BaseException:  # A panic in a Rust extension is not an Exception.
            self._consumer.fail(EngineError("The engine's output could not be decoded"))
            raise
        finally:
            with self._lock:
                self._items.popleft()
                if self._items:
                    self._schedule(self)

    def _put(self, item: EngineOutput | EngineError) -> None:
        with self._lock:
            self._items.append(item)
            if len(self._items) == 1:
                self._schedule(self)


class DecodingPool:
    """Consumers take turns, one output each. The threads start with the model, so no reply depends on a new thread."""

    def __init__(self) -> None:
        self._ready: SimpleQueue[OutputQueue | None] = SimpleQueue()
        try:
            for _ in range(_THREADS):
                threading.Thread(target=self._run, name=f"{THREAD_PREFIX}-decode", daemon=True).start()
        except BaseException:
            self.close()
            raise

    def queue_for(self, consumer: OutputConsumer) -> OutputQueue:
        return OutputQueue(consumer, self._ready.put)

    def close(self) -> None:
        """The threads end when they have passed on what is queued."""
        self._ready.put(None)

    def _run(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        """This is a call of its own so that a waiting thread holds no request, which would keep its model alive."""
        if (queue := self._ready.get()) is None:
            more = not self._ready.empty()
            self.close()  # The next thread must see it too.
            return more
        try:
            queue.deliver_next()
        except BaseException:
            log.exception("Could not decode the engine's output")
        return True
