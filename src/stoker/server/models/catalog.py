"""The models that a server offers, and one request's hold on those that it uses."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Self

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, ModelError, RequestError
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import Sampling, SchedulingOptions
from stoker.images.allowlist import EMPTY_ALLOWLIST, MediaAllowlist
from stoker.server.models.loader import Loader
from stoker.server.models.served import ServedModel
from stoker.server.models.specs import ModelSpec
from stoker.tasks.infill import Infill


class NotLoadedError(Exception):
    """Instead of blocking a worker thread. The endpoint waits for `loading`, and runs the route again."""

    def __init__(self, loading: Future[None]) -> None:
        self.loading = loading


class Catalog:
    """It answers once `open` has returned. `engine` is that of the first entry, if it has been started already."""

    def __init__(
        self,
        entries: Sequence[ModelSpec],
        *,
        engine: Supervisor | None = None,
        memory: int | None = None,
        fim_deadline_seconds: float | None = None,
        allowlist: MediaAllowlist = EMPTY_ALLOWLIST,
    ) -> None:
        self.slots = [ServedModel(entry) for entry in entries]
        self.slots[0].engine = engine
        self.fim = next((slot for slot in self.slots if slot.entry.infills), None)
        self.loader = Loader(self.slots, memory, fim_deadline_seconds, allowlist)
        self.created = int(time.time())
        self.ready = self.draining = False

    @classmethod
    def around(cls, pipeline: Pipeline) -> Self:
        """For a model that its caller has loaded, and will close."""
        catalog = cls([ModelSpec(pipeline.engine.model, permanent=True)])
        catalog.slots[0].fill(pipeline, None)
        catalog.ready = True
        return catalog

    def open(self) -> None:
        """Load what is wanted at the start, and check the headers of the rest. Raises if any of that fails."""
        for slot in self.slots:
            if not slot.entry.at_start:
                _ = slot.summary
        first = [slot for slot in self.slots if slot.entry.at_start]
        for slot in first:
            self.loader.hold(slot)
        for loading in [self.loader.load(slot) for slot in first]:
            if loading:
                loading.result()
        if self.fim and self.fim.infiller and not self.fim.infiller.supported:
            raise ModelError(f"{self.fim.name} cannot be the FIM model: its tokenizer has no markers for that")
        for slot in first:
            self.loader.release(slot)
        self.loader.start()
        self.ready = True

    @property
    def pipelines(self) -> dict[str, Pipeline]:
        return {slot.name: pipeline for slot in self.slots if (pipeline := slot.pipeline)}

    @property
    def status(self) -> str:
        if self.draining:
            return "draining"
        if not self.ready:
            return "loading"
        main = [slot.pipeline for slot in self.slots if slot.entry.main] or [self.slots[0].pipeline]
        return "ok" if any(pipeline is None or pipeline.engine.alive for pipeline in main) else "unavailable"

    def lease(self) -> "Lease":
        return Lease(self)


class Lease:
    """What a dialect sees as `Models`. No model that it has found is unloaded before it is closed."""

    def __init__(self, catalog: Catalog) -> None:
        self.created = catalog.created
        self.fim_model = catalog.fim.name if catalog.fim else None
        self._catalog = catalog
        self._keep_alive: float | None = None
        self._held: set[ServedModel] = set()
        self._closed = False
        self._lock = threading.Lock()  # a worker thread can outlast a request whose client has left

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._held:
                self._catalog.loader.release(self._held.pop())

    def offered(self) -> list[ServedModel]:
        if self._catalog.draining:
            raise EngineError("The server is shutting down", code="engine_unavailable")
        if not self._catalog.ready:
            raise EngineError("The model is still loading", code="engine_unavailable")
        return self._catalog.slots

    def describe(self, name: str | None, task: str = "generate") -> ServedModel:
        slots = self.offered()
        for spelling in (name, f"{name}:latest"):  # Ollama's routes drop that tag
            for slot in slots:
                if name and spelling in (slot.name, *slot.aliases):
                    return slot
        if ".." in (name or "").split("/"):
            raise RequestError("model is the id of a served model, never a path", param="model")
        main = [slot for slot in slots if slot.entry.main]
        if len(able := main if len(main) == 1 else [slot for slot in main if task in slot.offer.features]) == 1:
            return able[0]
        names = ", ".join(slot.name for slot in slots)
        raise RequestError(f"model must be one of {names}", param="model", code="model_not_found")

    def find(self, name: str | None, task: str = "generate") -> Pipeline:
        pipeline = self._loaded(name, task).pipeline
        assert pipeline
        return pipeline

    def infill(
        self, model_name: str | None, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions
    ) -> Completion:
        infiller = self._loaded(self.fim_model or model_name, "generate").infiller
        assert infiller
        return infiller.submit(infill, sampling, scheduling)

    def keep_alive(self, seconds: float | None) -> None:
        self._keep_alive = seconds

    def unload(self, name: str | None) -> ServedModel:
        slot = self.describe(name)
        if slot.entry.permanent:
            message = f"{slot.name} cannot be unloaded, since this server did not start its engines"
            raise RequestError(message, param="model", code="conflict")
        self._catalog.loader.unload(slot)
        return slot

    def _loaded(self, name: str | None, task: str) -> ServedModel:
        slot = self.describe(name, task)
        with self._lock:
            if self._closed:
                raise EngineError("The request has ended", code="engine_unavailable")
            if slot not in self._held:
                self._held.add(slot)
                self._catalog.loader.hold(slot)
            if loading := self._catalog.loader.load(slot, self._keep_alive):
                raise NotLoadedError(loading)
        return slot
