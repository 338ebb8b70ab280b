"""Loads and unloads models. Each load or unload gets a thread. The lock covers only bookkeeping."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from stoker.api.replies import public_error
from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, ModelError, RequestError
from stoker.generation.pipeline import Pipeline
from stoker.models.offload import measure_offload
from stoker.options import EngineOptions
from stoker.server.models.memory import MemoryEstimate, capacity, choose_kv_memory, shortage_message
from stoker.server.models.served import ServedModel

log = logging.getLogger(__name__)

MEMORY_TIMEOUT = 30  # How long a load waits for memory that busy models hold.
_MAX_SLEEP_SECONDS = 86_400
_RETRY_SECONDS = 5
_CAPACITY_SECONDS = 2  # Measuring it reads every process's status, which is too slow for each list of the models.


class Loader:
    def __init__(self, models: Sequence[ServedModel], memory: int | None) -> None:
        # These two are replaced and never changed, so reading takes no lock.
        self.offered = tuple(models)
        self.retired: tuple[ServedModel, ...] = ()  # No longer offered, but still in use or loaded.
        self._memory = memory
        self._budget = memory or capacity()
        self._capacity = self._budget, time.monotonic()
        self._changed = threading.Condition()
        self._gpu_lock = threading.Lock()  # Held while a model loads onto the GPUs, whose free memory it measures.
        self._unloading_bytes = 0  # Still reserved for engines that are shutting down.
        self._threads: list[threading.Thread] = []
        self._started = self._closed = False

    @property
    def models(self) -> tuple[ServedModel, ...]:
        with self._changed:
            return self.retired + self.offered

    @property
    def memory_limit(self) -> int:
        """The bytes that all models together may reserve."""
        if not self._memory and time.monotonic() > self._capacity[1] + _CAPACITY_SECONDS:
            self._capacity = capacity(), time.monotonic()
        return self._capacity[0]

    def start(self) -> None:
        """Ends start-up. Until now, loads are not logged, because the server reports their outcome itself."""
        with self._changed:
            self._started = True
            self._spawn(self._maintain)

    def set_offered(self, models: Sequence[ServedModel]) -> None:
        """A model that is no longer among them is unloaded once its requests have ended."""
        with self._changed:
            dropped = tuple(model for model in self.offered if model not in models)
            for model in dropped:
                model.retired = True
            self.offered, self.retired = tuple(models), self.retired + dropped
            self._changed.notify_all()

    def withdraw(self, models: Sequence[ServedModel]) -> None:
        """Unloads the models, and refuses requests for them until `withdrawn` is reset. Raises if one is in use."""
        with self._changed:
            if busy := next((model for model in models if model.leases or model.loading), None):
                message = f"{busy.name} is in use; try again once its requests have ended"
                raise RequestError(message, code="conflict")
            for model in models:
                if model.pipeline:
                    self._evict(model, "to delete it")
            for model in models:
                model.withdrawn = True
            self._changed.wait_for(lambda: not self._unloading_bytes)  # An earlier unload may still have files open.

    def hold(self, model: ServedModel) -> None:
        """Keeps the model from being unloaded until `release`."""
        with self._changed:
            model.check_not_withdrawn()
            if model.retired and model not in self.retired:  # The request found it just before it was replaced.
                self.retired += (model,)
            model.leases += 1

    def release(self, model: ServedModel) -> None:
        with self._changed:
            model.leases -= 1
            model.last_used = time.monotonic()
            if not model.leases and not model.pipeline and not model.loading:
                model.keep_alive = model.spec.keep_alive
            self._changed.notify_all()

    def load(self, model: ServedModel, keep_alive: float | None = None) -> Future[None] | None:
        """Returns a future for the load, which all callers share, or None if the model is loaded."""
        with self._changed:
            if keep_alive is not None and not model.spec.external:
                model.keep_alive = keep_alive
            if (not model.pipeline or model.needs_reload) and not model.loading:
                self._check_open()
                future = Future[None]()
                future.set_running_or_notify_cancel()  # A waiter that disconnects must not cancel it for others.
                self._spawn(partial(self._load, model, future))
                model.loading = future
            return model.loading

    def unload(self, model: ServedModel) -> None:
        """Unloads the model now or, if it is in use, when its last request ends."""
        with self._changed:
            if model.leases or model.loading:
                model.keep_alive = 0
                return
            thread = self._evict(model, "on request") if model.pipeline else None
        if thread:
            thread.join()

    def interrupt(self) -> None:
        """Stops every engine, even one that is loading."""
        with self._changed:
            self._closed = True
            for model in self.models:
                if model.engine:
                    model.engine.interrupt()
            self._changed.notify_all()

    def close(self) -> None:
        self.interrupt()
        for thread in self._threads:
            thread.join()
        for model in self.models:
            if model.pipeline:
                model.pipeline.close()
            if model.engine:
                model.engine.close()

    def _load(self, model: ServedModel, future: Future[None]) -> None:
        try:
            if model.pipeline:
                model.pipeline.close()
                with self._changed:
                    model.engine = None
                    model.reserved = 0
            if not model.engine:
                model.refresh()
            with self._gpu_lock if not model.engine and model.may_offload else nullcontext():
                engine = model.engine or self._start_engine(model)
                spec = model.spec
                pipeline = Pipeline(engine, spec.template, spec.allowlist, spec.chat_defaults, model.adapters)
            with self._changed:
                model.set_loaded(pipeline)
                model.loading = None
                self._changed.notify_all()
        except BaseException as failure:  # Whatever it is, the waiting requests must hear of it.
            if model.engine:
                model.engine.close()
            error = (
                failure if isinstance(failure, EngineError) else ModelError(str(public_error(cast(Exception, failure))))
            )
            with self._changed:
                model.engine = model.loading = None
                model.reserved = 0
                model.error = str(error)
                model.retry_at = time.monotonic() + _RETRY_SECONDS
                self._changed.notify_all()
            if self._started and not self._closed:
                log.error("%s cannot be loaded: %s", model.name, error)
            future.set_exception(error)
        else:
            pipeline.engine.ended.add_done_callback(self._wake)
            if self._started:
                log.info("Loaded %s with a context of %d tokens", model.name, pipeline.context)
            future.set_result(None)
            with suppress(ModelError, OSError):
                _ = model.estimate  # It can then be listed even if its files go.

    def _wake(self, _ended: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _start_engine(self, model: ServedModel) -> Supervisor:
        options = model.spec.options if model.spec.external else self._reserve_memory(model)
        # Adapters may have come and gone since the start, and the files of one that has loaded before may be missing.
        paths = {name: adapter.path for name, adapter in model.adapters.by_name.items()}
        lora = tuple(f"{name}={path}" for name, path in paths.items() if Path(path).exists())
        engine = Supervisor(model.spec.model, replace(options, lora=lora))
        with self._changed:
            model.engine = engine
            self._check_open()
        return engine

    def _reserve_memory(self, model: ServedModel) -> EngineOptions:
        """Reserves the model's memory, unloading idle models if necessary. Returns options with the KV size set."""
        estimate = self._make_room_on_gpu(model) if model.may_offload else model.estimate
        estimates = [estimate, *(one.estimate for one in self.offered if one.name != model.name)]
        limit = self._memory or capacity()
        # Keep the earlier budget unless free memory has changed a lot, so that a reload gets the same context.
        if abs(limit - self._budget) > self._budget // 4:
            self._budget = limit
        kv_memory = choose_kv_memory(estimate, estimates, limit)
        with suppress(EngineError):
            usual = choose_kv_memory(estimate, estimates, self._budget)
            if estimate.total(usual) <= limit:
                kv_memory = usual
        needed = estimate.total(kv_memory)
        deadline = time.monotonic() + (MEMORY_TIMEOUT if self._started else 0)
        with self._changed:
            self._count_early_engine()
            while (missing := needed + self._unloading_bytes + sum(one.reserved for one in self.models) - limit) > 0:
                self._check_open()
                if self._make_room(missing - self._unloading_bytes, model):
                    self._changed.wait()
                elif not self._changed.wait(deadline - time.monotonic()) or time.monotonic() > deadline:
                    busy = [one for one in self.models if one.reserved and (one.leases or one.loading)]
                    sizes = shortage_message(estimate, kv_memory, limit - sum(one.reserved for one in busy))
                    names = ", ".join(one.name for one in busy)
                    raise EngineError(f"{sizes} while these models are in use: {names}", code="engine_unavailable")
            self._check_open()
            model.reserved = needed
        return replace(estimate.options, kv_memory=kv_memory)

    def _count_early_engine(self) -> None:
        """A lone model's engine may have started without a reservation. It needs one once another model loads."""
        for model in self.models:
            if model.engine and not model.reserved and not model.spec.external:
                with suppress(EngineError, ModelError):
                    kv_memory = choose_kv_memory(model.estimate, [model.estimate], self._budget)
                    model.reserved = model.estimate.total(kv_memory)

    def _make_room_on_gpu(self, model: ServedModel) -> MemoryEstimate:
        """Unloads idle models from the GPUs, least recently used first, until it fits there or none is left."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._unloading_bytes)
                self._check_open()
            offload = measure_offload(model.path, model.estimate.footprint, model.spec.options)
            estimate = model.estimate._replace(offload=offload)
            with self._changed:
                idle = [one for one in self._idle() if one.engine_info.device != "cpu" and not one.spec.external]
                if not idle or not estimate.lacks_gpu_memory:
                    return estimate
                thread = self._evict(min(idle, key=lambda one: one.last_used), f"to make room for {model.name}")
            thread.join()

    def _make_room(self, missing: int, to_load: ServedModel) -> bool:
        """Unloads idle models, least recently used first. Returns False, unloading none, if they free too little."""
        idle = sorted(self._idle(), key=lambda model: model.last_used)
        if sum(model.reserved for model in idle) < missing:
            return False
        while missing > 0:
            missing -= idle[0].reserved
            self._evict(idle.pop(0), f"to make room for {to_load.name}")
        return True

    def _maintain(self) -> None:
        with self._changed:
            while not self._closed:
                try:
                    sleep = min([_MAX_SLEEP_SECONDS, *self._unload_idle(), *self._reload_closed()])
                except Exception:  # One cause is a thread that cannot be started.
                    log.exception("Could not unload or reload a model")
                    sleep = _RETRY_SECONDS
                self._changed.wait(sleep)

    def _unload_idle(self) -> list[float]:
        """Returns the seconds that the other idle models have left."""
        for model in self._idle():
            if model.idle_seconds_left <= 0:
                self._evict(model, "because it was updated or removed" if model.retired else "because it is idle")
        self.retired = tuple(model for model in self.retired if model.pipeline or model.leases or model.loading)
        return [model.idle_seconds_left for model in self._idle()]

    def _reload_closed(self) -> list[float]:
        """Returns the seconds until each retry. It waits for no request, since a load balancer would send none."""
        for model in self.offered:
            if model.needs_reload and time.monotonic() >= model.retry_at:
                self.load(model)
        return [one.retry_at - time.monotonic() for one in self.offered if one.needs_reload and not one.loading]

    def _idle(self) -> list[ServedModel]:
        return [model for model in self.models if model.pipeline and not model.leases and not model.loading]

    def _evict(self, model: ServedModel, reason: str) -> threading.Thread:
        pipeline = model.pipeline
        reserved = model.reserved
        assert pipeline

        def end() -> None:
            try:
                pipeline.close()
            finally:
                with self._changed:
                    self._unloading_bytes -= reserved
                    self._changed.notify_all()

        thread = self._spawn(end)  # If this fails, the model stays loaded.
        log.info("Unloading %s %s", model.name, reason)
        model.pipeline = model.engine = model.infiller = None
        model.reserved = 0
        model.keep_alive = model.spec.keep_alive
        self._unloading_bytes += reserved
        return thread

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, name="stoker-models", daemon=True)
        thread.start()
        self._threads = [*(one for one in self._threads if one.is_alive()), thread]
        return thread

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("The server is shutting down", code="engine_unavailable")
