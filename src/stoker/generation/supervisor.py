"""An engine that is always there: when its process dies or hangs, a new one goes on with the same requests."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from queue import Empty, SimpleQueue

import msgspec

from stoker.errors import EngineError, StokerError
from stoker.generation.engine_process import EXIT_SECONDS, EngineProcess
from stoker.generation.flights import Flights, Listener
from stoker.generation.watchdog import CHECK_SECONDS, Watchdog
from stoker.models.locate import Located, with_draft_model_located
from stoker.options import EngineOptions
from stoker.wire.codec import Abort
from stoker.wire.control import ControlRequest, EngineState, Forget, GetState, SetState, StateReply
from stoker.wire.messages import GenerateRequest, OutputBatch, Registration
from stoker.wire.rows import abort_row, to_rows

log = logging.getLogger(__name__)

_QUICK_RESTARTS = 3  # requests wait through so many attempts
_LONGEST_PAUSE_SECONDS = 30


class _Signal(Enum):
    SEND = auto()
    ENGINE_ENDED = auto()


class Supervisor:
    """Making one starts the engine and returns at once; `connect` waits until it has loaded.

    One thread sends and restarts, and one for each life of the engine receives.
    """

    def __init__(self, model: Located, options: EngineOptions) -> None:
        self.model = model
        self.restarts = 0
        self._options = with_draft_model_located(options)
        self._flights = Flights(None if options.max_queue is None else options.max_running + options.max_queue)
        # Sockets belong to one thread, and an abort can come from a finalizer at any point of any thread.
        self._orders: SimpleQueue[_Signal | Abort | ControlRequest] = SimpleQueue()
        self._closed = threading.Event()
        self._state, self._state_arrived = EngineState(), threading.Event()
        self._sender = threading.Thread(target=self._supervise, name="stoker-send", daemon=True)
        self._receiver: threading.Thread | None = None
        self._owner_pid = os.getpid()
        self._process = EngineProcess(model, self._options)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        """It takes requests, which is also so during a restart."""
        return self._flights.refusal is None

    @property
    def busy(self) -> int:
        """How many requests are in flight."""
        return len(self._flights)

    def connect(self) -> Registration:
        registration = self._process.connect()
        self._options = msgspec.structs.replace(self._options, context=registration.max_model_len)
        self._sender.start()
        return registration

    def submit(self, requests: Sequence[GenerateRequest], listener: Listener) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError("A model cannot be used in a forked process; load it there")
        self._flights.add(requests, listener)
        self._orders.put(_Signal.SEND)

    def abort(self, rids: list[str]) -> None:
        """Takes no lock, so that finalizers may call it. The answers are final rows."""
        if rids:
            self._orders.put(Abort(rids))

    def forget(self, token_ids: Sequence[int], keep: int, cache_salt: str = "") -> None:
        """Drop what is cached of these tokens beyond the first `keep`, before any later request is served."""
        self._orders.put(SetState(server_args={"forget": Forget(list(token_ids), keep, cache_salt)}))

    def state(self, seconds: float = 1) -> EngineState:
        """The engine answers between steps. After so many seconds, this is its previous answer."""
        if self.alive:
            self._state_arrived.clear()
            self._orders.put(GetState())
            self._state_arrived.wait(seconds)
        return self._state

    def interrupt(self) -> None:
        """End the engine for good. Unlike `close`, this may be called while another thread is in `connect`."""
        self._closed.set()
        self._process.interrupt()

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # a forked child must leave its parent's engine alone
            return
        self.interrupt()
        self._process.reap()
        if self._sender.ident is None:
            self._process.release()
        elif threading.current_thread() not in (self._sender, self._receiver):
            self._sender.join(EXIT_SECONDS)

    def _supervise(self) -> None:
        try:
            while True:
                self._serve(self._process)
                ending = self._process.reap()
                self._process.release()
                if self._closed.is_set():
                    return
                log.error("The engine of %s %s; restarting it", self.model.name, ending)
                self._flights.note_crash()
                if not self._restart():
                    return
        finally:
            self._flights.fail_all("The model has been closed")

    def _serve(self, process: EngineProcess) -> None:
        """Until this engine ends."""
        watchdog, next_check = Watchdog(process.pid), time.monotonic() + CHECK_SECONDS
        self._receiver = threading.Thread(target=self._receive, args=(process, watchdog), daemon=True)
        self._receiver.start()
        self._orders.put(_Signal.SEND)
        while True:
            with suppress(Empty):
                order = self._orders.get(timeout=CHECK_SECONDS if self._flights else None)
                if order is _Signal.ENGINE_ENDED:
                    return
                self._send(process, order)
            if self._flights and time.monotonic() >= next_check:
                next_check = time.monotonic() + CHECK_SECONDS
                if watchdog.finds_hang():
                    log.error("The engine of %s hangs", self.model.name)
                    process.kill()
                elif watchdog.silent_checks == 2:
                    process.link.control(GetState())  # a prefill sends no rows, but answers this

    def _send(self, process: EngineProcess, order: _Signal | Abort | ControlRequest) -> None:
        if not isinstance(order, _Signal | Abort):
            process.link.control(order)
            return
        if isinstance(order, Abort):
            process.link.abort(self._flights.cancel(order.rids))
        for request in self._flights.take_unsent():
            try:
                process.link.add(request)
            except (OverflowError, ValueError, TypeError) as error:  # such as an integer beyond 64 bits
                self._flights.deliver(abort_row(str(request.rid), f"Invalid request: {error}", status_code=400))

    def _receive(self, process: EngineProcess, watchdog: Watchdog) -> None:
        try:
            for message in process.messages():
                watchdog.silent_checks = 0
                if isinstance(message, StateReply):
                    self._state = msgspec.convert(message.internal_state, EngineState)
                    self._state_arrived.set()
                for row in to_rows(message) if isinstance(message, OutputBatch) else ():
                    if self._flights.deliver(row):
                        self._orders.put(_Signal.SEND)
        finally:
            self._orders.put(_Signal.ENGINE_ENDED)

    def _restart(self) -> bool:
        """False if the model was closed meanwhile."""
        for attempt in itertools.count(1):
            try:
                self._start_engine()
            except (StokerError, OSError) as error:
                if not self._closed.is_set():
                    log.error("The engine of %s does not start: %s", self.model.name, error)
                if attempt >= _QUICK_RESTARTS:
                    self._flights.fail_all(f"The engine has stopped, and does not start again: {error}")
                pause = 0 if attempt < _QUICK_RESTARTS else min(attempt - _QUICK_RESTARTS + 1, _LONGEST_PAUSE_SECONDS)
                if self._closed.wait(pause):
                    break
            else:
                self.restarts += 1
                self._flights.refusal = None
                return True
        return False

    def _start_engine(self) -> None:
        self._process = process = EngineProcess(self.model, self._options)
        if self._closed.is_set():
            process.interrupt()
        try:
            process.connect()
        except BaseException:
            process.reap()
            process.release()
            raise
