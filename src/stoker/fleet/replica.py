"""A replica runs one engine process, and reports its health and load to Ray."""

import asyncio
import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from stoker.engine_client.processes import EngineProcess
from stoker.errors import EngineError, ModelError
from stoker.fleet.ranks import POLL_SECONDS, RankAssignment
from stoker.fleet.settings import Settings
from stoker.logs import start_logging
from stoker.models.hub.locate import locate, with_paths_located

log = logging.getLogger(__name__)

INGRESS = "Ingress"
LOAD_METRIC = "stoker_requests"
_RECONNECT_TIMEOUT = 60  # a dropped engine reconnects at once, unless it hangs


class Replica:
    _process: EngineProcess | None = None

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        """Returns once the engine takes requests. Ray then counts the replica as running."""
        start_logging(logging.INFO)
        context = serve.get_replica_context()
        self._name = context.replica_tag
        self._ingress = serve.get_deployment_handle(INGRESS, context.app_name)
        self._model = await asyncio.to_thread(locate, settings.model, settings.options)
        self._options = await asyncio.to_thread(with_paths_located, settings.options, self._model.adapter)
        self._assignment = RankAssignment("", 0, None)
        self._exit: Future[str] = Future()
        self._connected_at = self._polled_at = math.inf
        while self._assignment.load is None:
            if self._exit.done():
                raise ModelError(self._exit.result())
            await self._poll()
            await asyncio.sleep(POLL_SECONDS / 8)
        self._poller = asyncio.create_task(self._poll_forever())

    async def check_health(self) -> None:
        if self._poller.done():
            self._poller.result()
        if self._process and self._exit.done():
            raise EngineError(f"The engine {self._process.reap()}")
        if self._polled_at - self._connected_at > _RECONNECT_TIMEOUT:
            raise EngineError("The ingress has dropped the engine")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD_METRIC: self._assignment.load or 0}

    def __del__(self) -> None:
        """The engine's requests resume on the other replicas."""
        if hasattr(self, "_poller") and not self._poller.get_loop().is_closed():
            self._poller.get_loop().call_soon_threadsafe(self._poller.cancel)
        if self._process:
            self._process.reap()

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._poll()

    async def _poll(self) -> None:
        """Restarts the engine if its address or rank changes, as when Ray restarts the ingress."""
        try:
            assignment: RankAssignment = await self._ingress.assignment.remote(self._name)
        except (RayError, RayServeException) as error:
            log.warning("The ingress does not answer: %s", type(error).__name__)
            return
        if (assignment.address, assignment.rank) != (self._assignment.address, self._assignment.rank):
            self._exit = Future()
            self._connected_at = math.inf
            if self._process:
                await asyncio.to_thread(self._process.reap)
            self._process = EngineProcess(self._model, self._options, assignment.address, assignment.rank)
            self._exit = ThreadPoolExecutor(1, "stoker-wait").submit(self._process.wait)
        self._assignment = assignment
        self._polled_at = time.monotonic()
        if assignment.load is not None:
            self._connected_at = self._polled_at
