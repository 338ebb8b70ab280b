"""A replica holds one engine process, and tells Ray its health and its load."""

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
from stoker.fleet.ranks import ASK_SECONDS, RankAssignment
from stoker.fleet.settings import Settings
from stoker.logs import start_logging
from stoker.models.hub.locate import locate, with_draft_model_located

log = logging.getLogger(__name__)

INGRESS = "Ingress"
LOAD_METRIC = "stoker_requests"
_DROPPED_SECONDS = 60  # an engine that was dropped shakes hands again at once, unless it hangs


class Replica:
    _process: EngineProcess | None = None

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        """Ray counts it as running once this returns, which is when its engine takes requests."""
        start_logging(logging.INFO)
        context = serve.get_replica_context()
        self._name = context.replica_tag
        self._ingress = serve.get_deployment_handle(INGRESS, context.app_name)
        self._model = await asyncio.to_thread(locate, settings.model)
        self._options = await asyncio.to_thread(with_draft_model_located, settings.options)
        self._assignment = RankAssignment("", 0, None)
        self._ending: Future[str] = Future()
        self._connected = self._asked = math.inf  # when each last happened
        while self._assignment.load is None:
            if self._ending.done():
                raise ModelError(self._ending.result())
            await self._follow_ingress()
            await asyncio.sleep(ASK_SECONDS / 8)
        self._following = asyncio.create_task(self._keep_following())

    async def check_health(self) -> None:
        if self._following.done():
            self._following.result()
        if self._process and self._ending.done():
            raise EngineError(f"The engine {self._process.reap()}")
        if self._asked - self._connected > _DROPPED_SECONDS:
            raise EngineError("The ingress has dropped the engine")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD_METRIC: self._assignment.load or 0}

    def __del__(self) -> None:
        """Its streams go on in the other replicas."""
        if hasattr(self, "_following") and not self._following.get_loop().is_closed():
            self._following.get_loop().call_soon_threadsafe(self._following.cancel)
        if self._process:
            self._process.reap()

    async def _keep_following(self) -> None:
        while True:
            await asyncio.sleep(ASK_SECONDS)
            await self._follow_ingress()

    async def _follow_ingress(self) -> None:
        """An ingress that Ray has started anew has another address, so the engine starts anew too."""
        try:
            assignment: RankAssignment = await self._ingress.assignment.remote(self._name)
        except (RayError, RayServeException) as error:
            log.warning("The ingress does not answer: %s", type(error).__name__)
            return
        if (assignment.address, assignment.rank) != (self._assignment.address, self._assignment.rank):
            self._ending, self._connected = Future(), math.inf
            if self._process:
                await asyncio.to_thread(self._process.reap)
            self._process = EngineProcess(self._model, self._options, assignment.address, assignment.rank)
            self._ending = ThreadPoolExecutor(1, "stoker-wait").submit(self._process.wait)
        self._assignment, self._asked = assignment, time.monotonic()
        if assignment.load is not None:
            self._connected = self._asked
