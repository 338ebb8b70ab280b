"""Keeps a model's engines running. When one dies or hangs, another resumes its requests."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from stoker.engine_client.dispatcher import Dispatcher
from stoker.engine_client.listener import EngineListener
from stoker.engine_client.processes import EXIT_TIMEOUT, ChildEngine, options_per_engine, private_address
from stoker.engine_client.recovery import OutputConsumer, RequestTracker
from stoker.engine_client.registry import THREAD_PREFIX, EngineHandle, EngineRegistry
from stoker.engine_client.watchdog import CHECK_SECONDS
from stoker.errors import EngineError, ModelError, RequestError, StokerError
from stoker.models.hub.locate import Located, with_draft_model_located
from stoker.options import EngineOptions
from stoker.protocol.engine import EngineSpec, EngineState, Forget
from stoker.protocol.request import EngineRequest

log = logging.getLogger(__name__)
T = TypeVar("T")

_REJOIN_TIMEOUT = 30  # Requests wait this long after the last external engine has left.
_CLOSED = "The model has been closed"
_NO_ENGINE = "No engine is connected"


class Supervisor:
    """The constructor starts the engines, or listens for external ones, and returns at once. `connect` waits for them.

    One thread sends to the engines and handles their joining and leaving. Other threads reach it through a queue,
    because a socket belongs to one thread, and a finalizer can abort a request at any point in any thread.
    """

    def __init__(self, model: Located, options: EngineOptions) -> None:
        self.model = model
        self._options = options if options.listen else with_draft_model_located(options)
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        routing = options.engines > 1 or bool(options.listen)
        self._tracker = RequestTracker(self._wake_sender, keep_finished=routing)
        self._registry = EngineRegistry(model, options)
        self._dispatcher = Dispatcher(self._tracker, self._registry, routing=routing)
        self._closed = threading.Event()
        self._started = threading.Event()  # It is also set if the start has failed.
        self._start_result: EngineSpec | StokerError = ModelError(f"{model.name} was closed while it loaded")
        self._no_engine_since = math.inf
        self._owner_pid = os.getpid()
        self._children: list[ChildEngine] = []  # by rank
        with ExitStack() as cleanup:
            address = options.listen or private_address(cleanup)
            on_join = partial(self._post, self._on_join)
            on_leave = partial(self._post, self._on_leave)
            self._listener = EngineListener(address, self._tracker, self._registry, on_join, on_leave)
            self.address = self._listener.address  # with the port that was picked
            cleanup.callback(self._listener.close)
            cleanup.callback(self._end_children)
            if options.listen:
                log.info("Waiting for %d engine(s) of %s at %s", options.engines, model.name, self.address)
            else:
                self._start_children(address)
            self._cleanup = cleanup.pop_all()
        self._sender = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}-send", daemon=True)
        self._sender.start()

    @property
    def pids(self) -> list[int]:
        """The child processes' ids, by rank."""
        return [child.process.pid for child in self._children]

    @property
    def alive(self) -> bool:
        """True while requests are accepted, which includes the time in which a child restarts."""
        return self._tracker.unavailable_reason is None

    @property
    def restarts(self) -> int:
        return self._registry.rejoins

    @property
    def loads(self) -> dict[int, int]:
        """The number of requests on each connected engine, by rank."""
        loads = self._dispatcher.loads()
        return {engine.rank: loads[engine] for engine in self._registry.engines}

    def connect(self) -> EngineSpec:
        self._started.wait()
        if isinstance(self._start_result, StokerError):
            raise type(self._start_result)(str(self._start_result))
        return self._start_result

    def check_room(self) -> None:
        """Raises the error that `submit` would if the queue is full now, so that a caller need not tokenize first."""
        self._tracker.check_room()

    def submit(self, requests: Sequence[EngineRequest], consumer: OutputConsumer) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError("A model cannot be used in a forked process; load it there")
        for rank in {request.data_parallel_rank for request in requests}:
            if rank is not None:
                self._check_rank(rank)
        self._tracker.add(requests, consumer)

    def abort(self, rids: list[str]) -> None:
        """Each request still gets a final output. This takes no lock, so that finalizers may call it."""
        if rids:
            self._post(self._dispatcher.cancel, rids)

    def forget(self, what: Forget) -> None:
        """The engines drop these tokens before they serve any later request."""
        self._post(self._registry.forget, what)

    def state(self, timeout: float = 1) -> EngineState:
        """Returns the sum over all engines. They answer between steps; a late one's previous answer is used."""
        return self._registry.total_state(self._work.put, timeout if self.alive else 0)

    def interrupt(self) -> None:
        """Ends the engines for good. Unlike `close`, this may be called while another thread is in `connect`."""
        self._closed.set()
        self._wake_sender()
        for child in self._children:
            child.process.interrupt()

    def close(self) -> None:
        """Ends the child engines, and disconnects from external ones."""
        if os.getpid() != self._owner_pid:  # A forked process must leave its parent's engines alone.
            return
        self.interrupt()
        self._end_children()
        if not threading.current_thread().name.startswith(THREAD_PREFIX):
            self._sender.join(EXIT_TIMEOUT)

    def _post(self, function: Callable[[T], None], argument: T) -> None:
        """Has the sending thread call the function."""
        self._work.put(partial(function, argument))

    def _wake_sender(self) -> None:
        self._work.put(lambda: None)

    def _start_children(self, address: str) -> None:
        count = self._options.engines
        options = options_per_engine(self.model, self._options)
        for rank in range(count):
            child = ChildEngine(self.model, options, address, rank, self._closed)
            self._children.append(child)
            name = self.model.name if count == 1 else f"{self.model.name} with rank {rank}"
            keep_running = partial(child.keep_running, name, partial(self._post, self._on_start_failed))
            threading.Thread(target=keep_running, name=f"{THREAD_PREFIX}-restart", daemon=True).start()

    def _end_children(self) -> None:
        self._closed.set()
        for child in self._children:
            child.process.reap()

    def _check_rank(self, rank: int) -> None:
        ranks = self._registry.ranks
        if rank not in ranks:
            known = ", ".join(map(str, sorted(ranks)))
            raise RequestError(f"data_parallel_rank must be one of {known}", param="data_parallel_rank")
        if len(ranks) > 1 and all(engine.rank != rank for engine in self._registry.engines):
            raise EngineError(f"The engine of data_parallel_rank {rank} is not connected", code="engine_unavailable")

    # The methods below run on the sending thread.

    def _run(self) -> None:
        next_check = time.monotonic() + CHECK_SECONDS
        try:
            while not self._closed.is_set():
                with suppress(Empty):
                    work = self._work.get(timeout=CHECK_SECONDS if self._tracker else None)
                    if not self._closed.is_set():
                        work()
                        self._dispatcher.send_due()
                if self._tracker and time.monotonic() >= next_check:
                    next_check = time.monotonic() + CHECK_SECONDS
                    self._check_engines()
        finally:
            self._tracker.fail_all(_CLOSED)
            self._started.set()
            self._cleanup.close()

    def _on_join(self, engine: EngineHandle) -> None:
        if self._children:
            self._children[engine.rank].on_join(engine.info)
        self._registry.add(engine)
        self._update_availability()

    def _on_leave(self, engine: EngineHandle) -> None:
        if engine in self._registry.engines:
            if self._children:
                self._children[engine.rank].on_leave()
            else:
                log.error("Engine %d of %s has left", engine.rank, self.model.name)
        self._registry.remove(engine)
        self._update_availability()
        self._dispatcher.on_crash(engine)
        self._listener.release(engine.connection)

    def _update_availability(self) -> None:
        options = self._options
        if decoding := self._registry.decode_engines:
            self._tracker.unavailable_reason = None
            self._no_engine_since = math.inf
            if options.max_queue is not None:
                max_running = sum(engine.spec.max_running or options.max_running for engine in decoding)
                self._tracker.limit = max_running + options.max_queue
            if not self._started.is_set() and len(self._registry.engines) >= options.engines:
                self._start_result = self._registry.freeze_spec()
                self._started.set()
        elif not self._children:
            self._tracker.unavailable_reason = _NO_ENGINE
            self._no_engine_since = min(self._no_engine_since, time.monotonic())

    def _on_start_failed(self, reason: str) -> None:
        if not self._started.is_set():
            self._start_result = ModelError(reason)
            self._closed.set()
        elif all(child.failing for child in self._children) and not self._registry.decode_engines:
            self._tracker.fail_all(f"The engine has stopped, and does not start again: {reason}")

    def _check_engines(self) -> None:
        if time.monotonic() > self._no_engine_since + _REJOIN_TIMEOUT:
            self._tracker.fail_all(_NO_ENGINE)
        loads = self._dispatcher.loads()
        for engine in self._registry.engines:
            process = self._children[engine.rank].process if self._children else None
            if not loads[engine]:
                engine.watchdog.silent_checks = 0
            elif engine.watchdog.finds_hang(process.pid if process else None):
                log.error("Engine %d of %s hangs", engine.rank, self.model.name)
                if process:
                    process.kill()
                engine.connection.disconnect()
            elif engine.info and engine.watchdog.silent_checks == 2:
                engine.connection.request_state()  # In a long prefill, an engine sends no outputs but answers this.
