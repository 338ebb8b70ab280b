"""Runs the stored batches: one at a time for each API key, oldest first."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial

from starlette.types import ASGIApp

from stoker.api.openai.batches import served_model
from stoker.batches.records import Batch, BatchError
from stoker.batches.requests import BatchRequest
from stoker.batches.results import Result
from stoker.batches.runner import run_rows
from stoker.batches.store import BatchStore
from stoker.errors import EngineError, RequestError
from stoker.logs import describe_error
from stoker.server.batches.job import ClaimedBatch
from stoker.server.batches.requests import post, result_of
from stoker.server.keys import Key
from stoker.server.models.catalog import Catalog

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.5
_RETRY_SECONDS = 5  # After a failure of the store, and while a batch waits for its model or another server runs it.


class _ModelGoneError(Exception):
    """An adapter was unloaded, for example. The batch then waits, since all its other requests would fail."""


class BatchService:
    """Only the event loop uses it. With no batch in progress, it does nothing until it is woken."""

    def __init__(self, app: ASGIApp, catalog: Catalog, keys: Sequence[Key]) -> None:
        self._app, self._catalog = app, catalog
        self._woken = {key: asyncio.Event() for key in keys}
        self._tasks: dict[Key, asyncio.Task[None]] = {}
        self._slots: asyncio.Semaphore | None = None
        self._stopped = False
        self._logged: set[str] = set()

    def start(self) -> None:
        """Goes on with the batches that an earlier server has left."""
        for key in self._woken:
            self.wake(key)

    def wake(self, key: Key) -> None:
        self._woken[key].set()
        if key not in self._tasks and self._catalog.ready and not self._stopped:
            self._tasks[key] = asyncio.create_task(self._serve(key))

    async def stop(self) -> None:
        """Cancels the requests in flight. They have no result, so the next server runs them."""
        self._stopped = True
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _serve(self, key: Key) -> None:
        store, woken = BatchStore(key.name), self._woken[key]
        swept = False
        while True:
            woken.clear()
            retry = True
            try:
                if not swept:
                    await asyncio.to_thread(store.sweep)
                    swept = True
                active = await asyncio.to_thread(store.active_batches)
                batches = await asyncio.to_thread(self._runnable, active)
                if await self._run_first_free(store, key, batches):
                    continue
                retry = bool(active)
            except Exception as error:
                self._log_once(f"Batches cannot run: {describe_error(error)}")
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), _RETRY_SECONDS if retry else None)

    def _runnable(self, batches: list[Batch]) -> list[Batch]:
        return [batch for batch in batches if batch.cancelling_at or self._has_models(batch)]

    def _has_models(self, batch: Batch) -> bool:
        with closing(self._catalog.lease()) as models, suppress(RequestError):
            if all(served_model(models, name, batch.endpoint) == model for name, model in batch.served_by.items()):
                return True
        self._log_once(f"The batch {batch.id} waits for a server of {', '.join(sorted({*batch.served_by.values()}))}")
        return False

    async def _run_first_free(self, store: BatchStore, key: Key, batches: list[Batch]) -> bool:
        """Returns False if there is none, or if other servers are running them all."""
        for batch in batches:
            if job := await asyncio.to_thread(ClaimedBatch.claim, store, batch):
                with closing(job), suppress(_ModelGoneError):
                    if job.batch.status == "in_progress":
                        await self._run(job, store, key)
                    await _finish(job)
                await asyncio.to_thread(store.sweep)
                return True
        return False

    async def _run(self, job: ClaimedBatch, store: BatchStore, key: Key) -> None:
        limit = self._limit()
        self._slots = self._slots or asyncio.Semaphore(limit)
        if key.max_running:  # One is left for the key's other requests.
            limit = min(limit, max(1, key.max_running - 1))
        running = asyncio.create_task(
            run_rows(job.requests(), partial(self._answer, key, job.batch), job.results, limit)
        )
        try:
            while not running.done() and await asyncio.to_thread(job.save_progress):
                await self._end_cancelled(store)
                await asyncio.wait([running], timeout=_PROGRESS_SECONDS)
        finally:
            running.cancel()
            await asyncio.wait([running])
        try:
            if not running.cancelled():
                running.result()
        except EngineError as error:
            job.errors = [BatchError(error.code, str(error))]

    async def _end_cancelled(self, store: BatchStore) -> None:
        """A batch that is cancelled while it waits for its turn need not wait any longer."""
        for batch in await asyncio.to_thread(store.active_batches):
            if batch.cancelling_at and (job := await asyncio.to_thread(ClaimedBatch.claim, store, batch)):
                with closing(job):
                    await _finish(job)

    def _limit(self) -> int:
        """Returns how many requests all batches together may have in flight.

        It is no more than can run at once, because a request that waits rises in priority. It also leaves half of the
        room in the engines to other requests.
        """
        limits = []
        for model in self._catalog.models:
            options = model.spec.options
            running = options.max_running * options.engines
            limits.append(running if options.max_queue is None else min(running, (running + options.max_queue) // 2))
        return max(1, min(limits, default=1))

    async def _answer(self, key: Key, batch: Batch, request: BatchRequest) -> Result:
        """Waits out the key's limits, a full queue and an engine's restart. Raises if the model cannot be loaded."""
        assert self._slots
        while not request.error:
            async with self._slots:
                response = await post(self._app, request, key)
            if response.status >= 500 and response.error["code"] in ("model_load_failed", "insufficient_memory"):
                raise EngineError(response.error["message"], code=response.error["code"])
            if response.status == 404 and not await asyncio.to_thread(self._has_models, batch):
                raise _ModelGoneError
            if response.retry_after is None:
                return result_of(request, response)
            await asyncio.sleep(response.retry_after)
        return result_of(request, None)

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("%s", message)


async def _finish(job: ClaimedBatch) -> None:
    """A shutdown waits for this, since the job must stay open and locked while the thread uses it."""
    finishing = asyncio.create_task(asyncio.to_thread(job.finish))
    try:
        await asyncio.shield(finishing)
    finally:
        await asyncio.wait([finishing])
    log.info("The batch %s has ended as %s", job.batch.id, job.batch.status)
