"""Engines that are always there: when one dies or hangs, another goes on with the same requests."""

import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from queue import Empty, SimpleQueue

from stoker.engine_client.dispatcher import Dispatcher
from stoker.engine_client.listener import EngineListener, Joined, Left
from stoker.engine_client.processes import EXIT_SECONDS, Children, NoStart
from stoker.engine_client.registry import THREAD_PREFIX, EngineHandle, EngineRegistry, States
from stoker.engine_client.tracker import Listener, RequestTracker
from stoker.engine_client.watchdog import CHECK_SECONDS
from stoker.errors import EngineError, ModelError, RequestError, StokerError
from stoker.models.hub.locate import Located, with_draft_model_located
from stoker.options import EngineOptions
from stoker.wire.codec import Abort, Output
from stoker.wire.control import EngineState, Forget, GetState, SetState, StateReply
from stoker.wire.handshake import Registration
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row

log = logging.getLogger(__name__)

_RETURN_SECONDS = 30  # for which requests wait when the last engine that others started has left
_CLOSED, _NO_ENGINE = "The model has been closed", "No engine is connected"


class _Signal(Enum):
    SEND = auto()
    STOP = auto()


_Order = _Signal | Abort | GetState | SetState | Joined | Left | NoStart


class Supervisor:
    """Making one starts the engines, or listens for them, and returns at once; `connect` waits until they are there.

    One thread sends and decides. Sockets belong to one thread, and an abort can come from a finalizer at any point of
    any thread, so everything reaches it through a queue.
    """

    def __init__(self, model: Located, options: EngineOptions) -> None:
        self.model = model
        self._options = options if options.listen else with_draft_model_located(options)
        self._flights = RequestTracker(None)
        self._dispatcher = Dispatcher(self._flights, routes=options.engines > 1 or bool(options.listen))
        self._roster = EngineRegistry(model, _vocab_size(model) if options.listen else None, options.context)
        self._states = States(one_disk=not options.listen)
        self._orders: SimpleQueue[_Order] = SimpleQueue()
        self._closed, self._settled = threading.Event(), threading.Event()
        self._outcome: Registration | StokerError = ModelError(f"{model.name} was closed while it loaded")
        self._deserted = math.inf  # since when there has been no engine
        self._owner_pid = os.getpid()
        self._children: Children | None = None
        with ExitStack() as cleanup:
            address = options.listen
            if not address:
                self._children = Children()
                cleanup.callback(self._children.remove_folder)
                address = self._children.address
            self._reception = EngineListener(address, self._orders.put, self._hear)
            cleanup.callback(self._reception.close)
            cleanup.callback(self._end_children)
            if self._children is None:
                log.info("Waiting for %d engine(s) of %s at %s", options.engines, model.name, self.address)
            else:
                self._children.start(model, self._options, self._closed, self._orders.put)
            self._cleanup = cleanup.pop_all()
        self._sender = threading.Thread(target=self._supervise, name=f"{THREAD_PREFIX}-send", daemon=True)
        self._sender.start()

    @property
    def address(self) -> str:
        """Where engines shake hands, with the port that was picked."""
        return self._reception.address

    @property
    def pids(self) -> list[int]:
        """Of the child processes, by rank."""
        return [child.process.pid for child in self._children or ()]

    @property
    def pid(self) -> int:
        return self.pids[0]

    @property
    def alive(self) -> bool:
        """It takes requests, which is also so while a child restarts."""
        return self._flights.refusal is None

    @property
    def restarts(self) -> int:
        return self._roster.returns

    @property
    def busy(self) -> int:
        """How many requests are in flight."""
        return len(self._flights)

    @property
    def loads(self) -> dict[int, int]:
        """How many requests each engine that is there holds, by its rank."""
        loads = self._dispatcher.loads()
        return {peer.rank: loads[peer] for peer in self._roster.peers}

    def connect(self) -> Registration:
        self._settled.wait()
        if isinstance(self._outcome, StokerError):
            raise type(self._outcome)(str(self._outcome))
        return self._outcome

    def submit(self, requests: Sequence[GenerateRequest], listener: Listener) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError("A model cannot be used in a forked process; load it there")
        for rank in {request.data_parallel_rank for request in requests}:
            if rank is not None:
                self._check_rank(rank)
        self._flights.add(requests, listener)
        self._orders.put(_Signal.SEND)

    def abort(self, rids: list[str]) -> None:
        """Takes no lock, so that finalizers may call it. The answers are final rows."""
        if rids:
            self._orders.put(Abort(rids))

    def forget(
        self, token_ids: Sequence[int], keep: int, cache_salt: str = "", media: Sequence[tuple[int, int, int]] = ()
    ) -> None:
        """Drop what is cached of these tokens beyond the first `keep`, before any later request is served."""
        self._orders.put(SetState(server_args={"forget": Forget(list(token_ids), keep, cache_salt, list(media))}))

    def state(self, seconds: float = 1) -> EngineState:
        """The engines' sum. They answer between steps; after so many seconds, a previous answer stands in."""
        return self._states.gather(self._roster.peers, lambda: self._orders.put(GetState()), seconds * self.alive)

    def interrupt(self) -> None:
        """End the engines for good. Unlike `close`, this may be called while another thread is in `connect`."""
        self._closed.set()
        self._orders.put(_Signal.STOP)
        for child in self._children or ():
            child.process.interrupt()

    def close(self) -> None:
        """Engines that others started go on running."""
        if os.getpid() != self._owner_pid:  # a forked child must leave its parent's engines alone
            return
        self.interrupt()
        self._end_children()
        if not threading.current_thread().name.startswith(THREAD_PREFIX):
            self._sender.join(EXIT_SECONDS)

    def _end_children(self) -> None:
        self._closed.set()
        for child in self._children or ():
            child.process.reap()

    def _check_rank(self, rank: int) -> None:
        if rank not in (ranks := self._roster.ranks):
            known = ", ".join(map(str, sorted(ranks)))
            raise RequestError(f"data_parallel_rank must be one of {known}", param="data_parallel_rank")
        if len(ranks) > 1 and all(peer.rank != rank for peer in self._roster.peers):
            raise EngineError(f"The engine of data_parallel_rank {rank} is away", code="engine_unavailable")

    def _hear(self, peer: EngineHandle, message: list[Row] | Output) -> None:
        if isinstance(message, list):
            if self._dispatcher.hear(peer, message):
                self._orders.put(_Signal.SEND)
        elif isinstance(message, StateReply):
            self._states.note(peer, message)

    def _supervise(self) -> None:
        next_check = time.monotonic() + CHECK_SECONDS
        try:
            while not self._closed.is_set():
                with suppress(Empty):
                    self._obey(self._orders.get(timeout=CHECK_SECONDS if self._flights else None))
                if self._flights and time.monotonic() >= next_check:
                    next_check = time.monotonic() + CHECK_SECONDS
                    self._check_engines()
        finally:
            self._flights.fail_all(_CLOSED)
            self._settled.set()
            self._cleanup.close()

    def _obey(self, order: _Order) -> None:
        if self._closed.is_set():
            return
        if isinstance(order, GetState):
            for peer in self._roster.peers:
                if peer.offer:
                    peer.link.control(order)
        elif isinstance(order, SetState):
            self._roster.tell_all(order)
        elif isinstance(order, Abort):
            self._dispatcher.cancel(order.rids)
        elif isinstance(order, Joined):
            self._welcome(order.peer)
        elif isinstance(order, Left):
            self._part_with(order.peer)
        elif isinstance(order, NoStart):
            self._give_up(order.reason)
        if not isinstance(order, GetState | SetState):
            self._dispatcher.send_due(self._roster.peers)

    def _welcome(self, peer: EngineHandle) -> None:
        if self._children:
            self._children[peer.rank].note_joined(peer.offer)
        self._roster.add(peer)
        self._take_stock()

    def _part_with(self, peer: EngineHandle) -> None:
        if peer in self._roster.peers:
            if self._children:
                self._children[peer.rank].note_left()
            else:
                log.error("Engine %d of %s has left", peer.rank, self.model.name)
        self._roster.remove(peer)
        self._take_stock()
        self._dispatcher.drop(peer)
        self._reception.release(peer.link)

    def _take_stock(self) -> None:
        options, serving = self._options, self._roster.serving
        if serving:
            self._flights.refusal, self._deserted = None, math.inf
            if options.max_queue is not None:
                slots = sum(peer.registration.max_num_seqs or options.max_running for peer in serving)
                self._flights.limit = slots + options.max_queue
            if not self._settled.is_set() and len(self._roster.peers) >= options.engines:
                self._outcome = self._roster.settle()
                self._settled.set()
        elif self._children is None:
            self._flights.refusal, self._deserted = _NO_ENGINE, min(self._deserted, time.monotonic())

    def _give_up(self, reason: str) -> None:
        if not self._settled.is_set():
            self._outcome = ModelError(reason)
            self._closed.set()
        elif self._children and self._children.given_up and not self._roster.serving:
            self._flights.fail_all(f"The engine has stopped, and does not start again: {reason}")

    def _check_engines(self) -> None:
        if time.monotonic() > self._deserted + _RETURN_SECONDS:
            self._flights.fail_all(_NO_ENGINE)
        loads = self._dispatcher.loads()
        for peer in self._roster.peers:
            process = self._children[peer.rank].process if self._children else None
            if not loads[peer]:
                peer.watchdog.silent_checks = 0
            elif peer.watchdog.finds_hang(process.pid if process else None):
                log.error("Engine %d of %s hangs", peer.rank, self.model.name)
                if process:
                    process.kill()
                peer.link.hang_up()
            elif peer.offer and peer.watchdog.silent_checks == 2:
                peer.link.control(GetState())  # a prefill sends no rows, but answers this


def _vocab_size(model: Located) -> int:
    from stoker.models.reader import open_checkpoint  # slow to import, and children start before that

    return open_checkpoint(model.path).vocab_size
