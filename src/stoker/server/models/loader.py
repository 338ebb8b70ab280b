"""Loading and unloading. Each runs on a thread of its own, and the one lock is held only to count and to decide."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, ModelError
from stoker.generation.pipeline import Pipeline
from stoker.images.allowlist import MediaAllowlist
from stoker.options import EngineOptions
from stoker.server.failures import shown
from stoker.server.models.memory import capacity, choose_kv_memory, shortage
from stoker.server.models.served import ServedModel

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30  # for memory that busy models hold
_LONGEST_SLEEP_SECONDS = 86_400


class Loader:
    def __init__(
        self,
        slots: Sequence[ServedModel],
        memory: int | None,
        fim_deadline_seconds: float | None,
        allowlist: MediaAllowlist,
    ) -> None:
        self._allowlist = allowlist
        self._slots = slots
        self._memory = memory
        self._budget = memory or capacity()
        self._fim_deadline_seconds = fim_deadline_seconds
        self._changed = threading.Condition()
        self._leaving = 0  # bytes of engines that are on their way out
        self._threads: list[threading.Thread] = []
        self._started = self._closed = False

    def start(self) -> None:
        """Before this, models are loaded for the server's start, which reports how that went."""
        with self._changed:
            self._started = True
            self._spawn(self._unload_idle)

    def hold(self, slot: ServedModel) -> None:
        """Until `release`, the model is not unloaded."""
        with self._changed:
            slot.users += 1

    def release(self, slot: ServedModel) -> None:
        with self._changed:
            slot.users -= 1
            slot.last_used = time.monotonic()
            if not slot.users and not slot.pipeline and not slot.loading:
                slot.keep_alive = slot.entry.keep_alive
            self._changed.notify_all()

    def load(self, slot: ServedModel, keep_alive: float | None = None) -> Future[None] | None:
        """What to wait for, unless it is loaded. Everyone who asks meanwhile waits for the same."""
        with self._changed:
            if keep_alive is not None and not slot.entry.permanent:
                slot.keep_alive = keep_alive
            if not slot.pipeline and not slot.loading:
                self._check_open()
                slot.loading = future = Future[None]()
                future.set_running_or_notify_cancel()  # so that one waiter's leaving cannot cancel it
                self._spawn(lambda: self._load(slot, future))
            return slot.loading

    def unload(self, slot: ServedModel) -> None:
        """If it is in use, that happens when its last request ends."""
        with self._changed:
            if slot.users or slot.loading:
                slot.keep_alive = 0
                return
            ending = self._evict(slot, "on request") if slot.pipeline else None
        if ending:
            ending.join()

    def interrupt(self) -> None:
        """End every engine, also those that are loading."""
        with self._changed:
            self._closed = True
            for slot in self._slots:
                if slot.engine:
                    slot.engine.interrupt()
            self._changed.notify_all()

    def close(self) -> None:
        self.interrupt()
        for thread in self._threads:
            thread.join()
        for slot in self._slots:
            if slot.pipeline:
                slot.pipeline.close()
            elif slot.engine:
                slot.engine.close()

    def _load(self, slot: ServedModel, future: Future[None]) -> None:
        try:
            pipeline = Pipeline(slot.engine or self._start_engine(slot), slot.entry.template, self._allowlist)
        except Exception as failure:
            if slot.engine:
                slot.engine.close()
            error = failure if isinstance(failure, EngineError) else ModelError(str(shown(failure)))
            with self._changed:
                slot.engine, slot.loading, slot.claim, slot.error = None, None, 0, str(error)
                self._changed.notify_all()
            if self._started and not self._closed:
                log.error("%s cannot be loaded: %s", slot.name, error)
            future.set_exception(error)
        else:
            with self._changed:
                slot.fill(pipeline, self._fim_deadline_seconds)
                slot.loading = None
                self._changed.notify_all()
            if self._started:
                log.info("Loaded %s with a context of %d tokens", slot.name, pipeline.context)
            future.set_result(None)

    def _start_engine(self, slot: ServedModel) -> Supervisor:
        engine = Supervisor(slot.entry.model, slot.entry.options if slot.entry.permanent else self._admit(slot))
        with self._changed:
            slot.engine = engine
            self._check_open()
        return engine

    def _admit(self, slot: ServedModel) -> EngineOptions:
        """Claim its memory, from idle models if need be."""
        demand, everyone, limit = slot.demand, [one.demand for one in self._slots], self._memory or capacity()
        # The budget stands unless other programs have taken or freed much, so that a reload gives the same context.
        if abs(limit - self._budget) > self._budget // 4:
            self._budget = limit
        kv_memory = choose_kv_memory(demand, everyone, limit)
        with suppress(EngineError):
            if demand.total(usual := choose_kv_memory(demand, everyone, self._budget)) <= limit:
                kv_memory = usual
        needed, deadline = demand.total(kv_memory), time.monotonic() + (PATIENCE_SECONDS if self._started else 0)
        with self._changed:
            while (missing := needed + self._leaving + sum(one.claim for one in self._slots) - limit) > 0:
                self._check_open()
                if self._make_room(missing - self._leaving, slot):
                    self._changed.wait()
                elif not self._changed.wait(deadline - time.monotonic()) or time.monotonic() > deadline:
                    busy = [one for one in self._slots if one.claim and (one.users or one.loading)]
                    sizes = shortage(demand, kv_memory, limit - sum(one.claim for one in busy))
                    names = ", ".join(one.name for one in busy)
                    raise EngineError(f"{sizes} beside what is in use: {names}", code="engine_unavailable")
            self._check_open()
            slot.claim = needed
        return demand.with_kv(kv_memory)

    def _make_room(self, missing: int, newcomer: ServedModel) -> bool:
        """The least recently used go first, and none goes unless that helps."""
        idle = sorted(self._idle(), key=lambda slot: slot.last_used)
        if sum(slot.claim for slot in idle) < missing:
            return False
        while missing > 0:
            missing -= idle[0].claim
            self._evict(idle.pop(0), f"to make room for {newcomer.name}")
        return True

    def _unload_idle(self) -> None:
        with self._changed:
            while not self._closed:
                self._changed.wait(self._unload_expired())

    def _unload_expired(self) -> float:
        """Returns the seconds until the next is due."""
        for slot in self._idle():
            if slot.idle_seconds_left <= 0:
                self._evict(slot, "because it is idle")
        return min([_LONGEST_SLEEP_SECONDS, *(slot.idle_seconds_left for slot in self._idle())])

    def _idle(self) -> list[ServedModel]:
        return [slot for slot in self._slots if slot.pipeline and not slot.users]

    def _evict(self, slot: ServedModel, reason: str) -> threading.Thread:
        pipeline, claim = slot.pipeline, slot.claim
        assert pipeline
        log.info("Unloading %s %s", slot.name, reason)
        slot.pipeline = slot.engine = slot.infiller = None
        slot.claim, slot.keep_alive = 0, slot.entry.keep_alive
        self._leaving += claim

        def end() -> None:
            try:
                pipeline.close()
            finally:
                with self._changed:
                    self._leaving -= claim
                    self._changed.notify_all()

        return self._spawn(end)

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, name="stoker-models", daemon=True)
        thread.start()
        self._threads = [*(one for one in self._threads if one.is_alive()), thread]
        return thread

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("The server is shutting down", code="engine_unavailable")
