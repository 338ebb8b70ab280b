"""Keeps a model's engines running. When one dies or hangs, another resumes its requests."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from stoker.engine_client.children import MAX_BACKOFF_SECONDS, MAX_FAILURES, ChildEngine, FilesChangedError
from stoker.engine_client.decoding import DecodingPool
from stoker.engine_client.dispatcher import Dispatcher
from stoker.engine_client.listener import EngineListener
from stoker.engine_client.model_files import ModelFiles
from stoker.engine_client.processes import EXIT_TIMEOUT, options_per_engine, private_address
from stoker.engine_client.recovery import OutputConsumer, RequestTracker
from stoker.engine_client.registry import EngineHandle, EngineRegistry
from stoker.engine_client.threads import THREAD_PREFIX, ThreadGroup
from stoker.engine_client.watchdog import CHECK_SECONDS
from stoker.errors import EngineError, ModelError, RequestError, StokerError
from stoker.models.hub.locate import Located, locate_adapter, with_paths_located
from stoker.options import EngineOptions
from stoker.protocol.engine import EngineSpec, EngineState, Forget
from stoker.protocol.request import EngineRequest
from stoker.system import descriptor_limit, wait_for

log = logging.getLogger(__name__)
T = TypeVar("T")

_REJOIN_TIMEOUT = 30  # Requests wait this long after the last external engine has left.
_HEALTHY_SECONDS = 60  # An engine that has served this long resets the count of consecutive failures.
_MIN_DESCRIPTORS = 1024  # macOS starts with 256, and each engine takes about 20.
_NO_ENGINE = "No engine is connected"


class _SocketGoneError(EngineError):
    """No engine can join, as after a cleaner of temporary files has removed the folder."""


class Supervisor:
    """The constructor starts the engines, or listens for external ones, and returns at once. `connect` waits for them.

    One thread sends to the engines and handles their joining and leaving. Other threads reach it through a queue,
    because a socket belongs to one thread, and a finalizer can abort a request at any point in any thread.

    After an exception in that thread or in its `ThreadGroup`, nothing is repaired. The sockets, the group and the
    children are all replaced, and the requests resume as after a crash.
    """

    def __init__(self, model: Located, options: EngineOptions) -> None:
        descriptor_limit(_MIN_DESCRIPTORS)
        self.model = model
        self.adapter_paths = {name: locate_adapter(source) for name, source in options.adapters.items()}
        self._options = options if options.listen else with_paths_located(options, model.adapter)
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        routing = options.engines > 1 or bool(options.listen)
        self._tracker = RequestTracker(self._wake_sender, keep_finished=routing)
        self._registry = EngineRegistry(model, options)
        self._dispatcher = Dispatcher(self._tracker, self._registry, routing=routing)
        self._closed = threading.Event()
        self._closed_reason = "The model has been closed"
        self.ended: Future[None] = Future()  # It is done once the supervisor has closed, and its engines are gone.
        self._started = threading.Event()  # It is also set if the start has failed.
        self._start_result: EngineSpec | StokerError = ModelError(f"{model.name} was closed while it loaded")
        self._no_engine_since = math.inf
        self._failures = 0  # exceptions in a row
        self._owner_pid = os.getpid()
        self._children = [] if options.listen else self._make_children()  # by rank
        self.address = options.listen or ""
        self._decoding = DecodingPool()
        opened = ExitStack()
        try:
            self._open(opened)
            self._sender = threading.Thread(target=self._run, args=(opened,), name=f"{THREAD_PREFIX}-send", daemon=True)
            self._sender.start()
        except BaseException:
            self._decoding.close()
            opened.close()
            raise

    @property
    def pids(self) -> list[int]:
        """The child processes' ids, by rank."""
        return [child.process.pid for child in self._children if child.process]

    @property
    def closed(self) -> bool:
        """True if it will never serve again. It closes itself if a restart finds the model's files changed."""
        return self._closed.is_set()

    @property
    def alive(self) -> bool:
        """True if an engine could serve a request now. While a child restarts, requests are still accepted."""
        if self.closed or self._tracker.unavailable_reason or not self._registry.decode_engines:
            return False
        if not self._children or any(child.serving for child in self._children):
            return True
        self._wake_sender()  # It sleeps while there are no requests, and so may not know of a stopped engine.
        return False

    @property
    def restarts(self) -> int:
        return self._registry.rejoins

    @property
    def loads(self) -> dict[int, int]:
        """The number of requests on each connected engine, by rank."""
        loads = self._dispatcher.loads()
        return {engine.rank: loads[engine] for engine in self._registry.engines}

    @property
    def decode_ranks(self) -> list[int]:
        """The ranks of the connected engines that a request can be sent to."""
        return [engine.rank for engine in self._registry.decode_engines]

    def connect(self) -> EngineSpec:
        wait_for(self._started)
        if isinstance(self._start_result, StokerError):
            raise type(self._start_result)(str(self._start_result))
        return self._start_result

    def check_room(self) -> None:
        """Raises the error that `submit` would if the queue is full now, so that a caller need not tokenize first."""
        self._tracker.check_room()

    def submit(self, requests: Sequence[EngineRequest], consumer: OutputConsumer, *, admitted: bool = False) -> None:
        """With `admitted`, the requests continue work that is under way, so a full queue does not refuse them."""
        if os.getpid() != self._owner_pid:
            raise EngineError("A model cannot be used in a forked process; load it there")
        for rank in {request.data_parallel_rank for request in requests}:
            if rank is not None:
                self._check_rank(rank)
        self._tracker.add(requests, self._decoding.queue_for(consumer), admitted=admitted)

    def abort(self, rids: list[str]) -> None:
        """Each request still gets a final output. This takes no lock, so that finalizers may call it."""
        if rids:
            self._post(self._dispatcher.cancel, rids)

    def forget(self, what: Forget) -> None:
        """The engines drop these tokens before they serve any later request."""
        self._post(self._registry.forget, what)

    def drop_adapter(self, digest: str) -> None:
        """The engines free the adapter's weights once no request uses them."""
        self._post(self._registry.drop_adapter, digest)

    def state(self, timeout: float = 1) -> EngineState:
        """Returns the sum over all engines. They answer between steps; a late one's previous answer is used."""
        return self._registry.total_state(self._work.put, timeout if self.alive else 0)

    def interrupt(self) -> None:
        """Ends the engines for good. Unlike `close`, this may be called while another thread is in `connect`."""
        self._closed.set()
        self._wake_sender()
        for child in self._children:
            if child.process:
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

    def _make_children(self) -> list[ChildEngine]:
        files = ModelFiles(self.model.path)
        options = options_per_engine(self.model, self._options)
        ranks = range(self._options.engines)
        return [ChildEngine(self.model, files, options, rank, self._on_start_failed) for rank in ranks]

    def _end_children(self) -> None:
        for child in self._children:
            if child.process:
                child.process.reap()

    def _check_rank(self, rank: int) -> None:
        ranks = self._registry.ranks
        if rank not in ranks:
            known = ", ".join(map(str, sorted(ranks)))
            raise RequestError(f"data_parallel_rank must be one of {known}", param="data_parallel_rank")
        if len(ranks) > 1 and all(engine.rank != rank for engine in self._registry.engines):
            raise EngineError(f"The engine of data_parallel_rank {rank} is not connected", code="engine_unavailable")

    # The methods below run on the sending thread, or before it starts.

    def _open(self, cleanup: ExitStack) -> None:
        threads = ThreadGroup(self._work.put)
        cleanup.callback(threads.close)
        address = private_address(cleanup) if self._children else self.address
        self._listener = EngineListener(address, threads, self._tracker, self._registry, self._on_join, self._on_leave)
        self.address = self._listener.handshake.address  # with the port that was picked
        cleanup.callback(self._listener.close)
        cleanup.callback(self._end_children)
        cleanup.callback(self._drop_engines)
        for child in self._children:
            child.start(self.address, threads)
        if not self._children:
            log.info("Waiting for %d engine(s) of %s at %s", self._options.engines, self.model.name, self.address)

    def _run(self, opened: ExitStack | None) -> None:
        try:
            while opened or not self._closed.wait(min(2 * max(self._failures - 1, 0), MAX_BACKOFF_SECONDS)):
                try:
                    with opened or ExitStack() as cleanup:
                        if not opened:
                            self._open(cleanup)
                        self._serve()
                except BaseException as error:
                    self._on_exception(error)
                opened = None
        finally:
            self._closed.set()
            self._tracker.fail_all(self._closed_reason)
            self._decoding.close()
            self._started.set()
            self.ended.set_result(None)

    def _serve(self) -> None:
        next_check = time.monotonic() + CHECK_SECONDS
        while not self.closed:
            needs_checks = self._needs_checks()
            try:
                work = self._work.get(timeout=max(next_check - time.monotonic(), 0) if needs_checks else None)
            except Empty:
                pass
            else:
                if self.closed:
                    break
                work()
                self._dispatcher.send_due()
            if time.monotonic() >= next_check and not self.closed:
                next_check = time.monotonic() + CHECK_SECONDS
                self._check_engines()
        self._tracker.fail_all(self._closed_reason)  # The requests need not wait for the engines to exit.

    def _needs_checks(self) -> bool:
        """An idle model whose engines are all there takes no CPU time."""
        engines = self._registry.engines
        if (len(engines) < len(self._children) or not engines) and not self._listener.handshake.reachable:
            raise _SocketGoneError(f"The socket file of {self.model.name} has been removed")
        return bool(self._tracker) or not engines or not all(child.serving for child in self._children)

    def _on_exception(self, error: BaseException) -> None:
        if isinstance(error, FilesChangedError):
            log.warning("%s", error)
            self._closed_reason = str(error)
            self._closed.set()
            if not self._started.is_set():
                self._start_result = ModelError(str(error))
        elif isinstance(error, _SocketGoneError):
            log.warning("%s; starting over with a new one", error)
        else:
            for engine in filter(None, self._tracker.loads()):  # The exception may have cut `_drop` short.
                self._tracker.on_crash(engine)
            self._failures += 1
            expected = isinstance(error, OSError | StokerError)  # The message of any other may quote a request.
            reason = str(error) if expected else type(error).__name__
            log.error("Starting over with the engines of %s: %s", self.model.name, reason, exc_info=not expected)
            if self._failures >= MAX_FAILURES:
                self._fail_requests(reason)

    def _on_join(self, engine: EngineHandle) -> None:
        if self._children and not self._children[engine.rank].on_join(engine):
            engine.connection.disconnect()
            return
        self._registry.add(engine)
        self._update_availability()

    def _on_leave(self, engine: EngineHandle) -> None:
        if self._children:
            self._children[engine.rank].on_leave(engine)
        elif engine in self._registry.engines:
            log.error("Engine %d of %s has left", engine.rank, self.model.name)
        self._drop(engine)
        self._listener.release(engine.connection)

    def _drop_engines(self) -> None:
        while self._registry.engines:
            self._drop(self._registry.engines[0])

    def _drop(self, engine: EngineHandle) -> None:
        if time.monotonic() > engine.joined_at + _HEALTHY_SECONDS:
            self._failures = 0
        self._registry.remove(engine)
        if not self.closed:
            self._update_availability()
            self._dispatcher.on_crash(engine)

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
        none_left = all(child.failing for child in self._children) and not self._registry.decode_engines
        if none_left or not self._started.is_set():
            self._fail_requests(reason)

    def _fail_requests(self, reason: str) -> None:
        if self._started.is_set():
            self._tracker.fail_all(f"The engine has stopped, and does not start again: {reason}")
        else:
            self._start_result = ModelError(reason)
            self._closed.set()

    def _check_engines(self) -> None:
        if self._tracker and time.monotonic() > self._no_engine_since + _REJOIN_TIMEOUT:
            self._tracker.fail_all(_NO_ENGINE)
        for one in self._children:
            one.check()
        loads = self._dispatcher.loads()
        for engine in self._registry.engines:
            child = self._children[engine.rank] if self._children else None
            process = child.process if child else None
            if not loads[engine] and (child is None or child.serving):
                engine.watchdog.silent_checks = 0
            elif engine.watchdog.finds_hang(process.pid if process else None):
                log.error("Engine %d of %s hangs", engine.rank, self.model.name)
                if child:
                    child.on_leave(engine, hung=True)
                engine.connection.disconnect()
            elif engine.info and engine.watchdog.silent_checks == 2:
                engine.connection.request_state()  # In a long prefill, an engine sends no outputs but answers this.
