"""The catalog of served models, and the lease that keeps a request's models loaded."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, cast

from stoker.api.models import ModelInfo
from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, ModelError, RequestError
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import Sampling, SchedulingOptions
from stoker.models.hub.locate import locate_adapter
from stoker.models.hub.names import match_name
from stoker.options import check_adapter_name
from stoker.request_warnings import warn, warn_ignored
from stoker.server.keys import NO_KEY, Key
from stoker.server.models.loader import Loader, ServedModel
from stoker.server.models.specs import ModelSpec
from stoker.tasks.infill import Infill

log = logging.getLogger(__name__)


class _Selection(NamedTuple):
    model: ServedModel
    adapter: str | None = None


class _AdapterInfo:
    """Implements `ModelInfo`. An adapter is described as its model is, under its own name."""

    def __init__(self, model: ServedModel, name: str) -> None:
        self._model = model
        self.name, self.parent, self.aliases = name, model.name, ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _info(model: ServedModel, adapter: str | None) -> ModelInfo:
    return model if adapter is None else cast(ModelInfo, _AdapterInfo(model, adapter))


class NotLoadedError(Exception):
    """Raised instead of blocking a worker thread. The endpoint awaits `loading`, then runs the route again."""

    def __init__(self, loading: Future[None]) -> None:
        self.loading = loading


class Catalog:
    """Serves requests once `open` has returned. `engine` is the first model's, if the caller has started it."""

    def __init__(self, specs: Sequence[ModelSpec], engine: Supervisor | None = None, memory: int | None = None) -> None:
        self.models = [ServedModel(spec) for spec in specs]
        self.models[0].engine = engine
        self.fim = next((model for model in self.models if model.spec.serves_fim), None)
        self.loader = Loader(self.models, memory)
        self.adapter_lock = threading.Lock()  # It keeps names unique across models.
        self.created = int(time.time())
        self.ready = self.draining = False

    def open(self) -> None:
        """Loads the start-up models and checks the file headers of the others. Raises on any failure."""
        for model in self.models:
            if not model.spec.at_start:
                _ = model.summary
        initial = [model for model in self.models if model.spec.at_start]
        for model in initial:
            self.loader.hold(model)
        for loading in [self.loader.load(model) for model in initial]:
            if loading:
                loading.result()
        if self.fim and self.fim.infiller and not self.fim.infiller.supported:
            raise ModelError(f"{self.fim.name} cannot be the FIM model: its tokenizer has no FIM tokens")
        for model in initial:
            self.loader.release(model)
        self.loader.start()
        self.ready = True

    @property
    def pipelines(self) -> dict[str, Pipeline]:
        return {model.name: pipeline for model in self.models if (pipeline := model.pipeline)}

    @property
    def status(self) -> str:
        if self.draining:
            return "draining"
        if not self.ready:
            return "loading"
        main = [model.pipeline for model in self.models if model.spec.main] or [self.models[0].pipeline]
        return "ok" if any(pipeline is None or pipeline.engine.alive for pipeline in main) else "unavailable"

    def lease(self, key: Key = NO_KEY, *, needs_room: bool = False) -> "Lease":
        return Lease(self, key, needs_room)


class Lease:
    """Implements `Models` for one request. The models that it finds stay loaded until it is closed.

    With `needs_room`, a model whose queue is full refuses the request before any time is spent on its prompt.
    """

    def __init__(self, catalog: Catalog, key: Key, needs_room: bool) -> None:
        self.created = catalog.created
        self.fim_model = catalog.fim.name if catalog.fim else None
        self.keep_alive: float | None = None
        self._catalog = catalog
        self._key = key
        self._needs_room = needs_room
        self._held: set[ServedModel] = set()
        self._closed = False
        self._lock = threading.Lock()  # A worker thread can outlive a request whose client has disconnected.

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._held:
                self._catalog.loader.release(self._held.pop())

    def list_models(self) -> list[ModelInfo]:
        return [_info(model, adapter) for model in self._served() for adapter in (None, *model.adapters.by_name)]

    def describe(self, name: str | None, task: str = "generate") -> ModelInfo:
        return _info(*self._select(name, task))

    def find(self, name: str | None, task: str = "generate") -> Pipeline:
        model, adapter = self._loaded(name, task)
        assert model.pipeline
        return model.pipeline.with_adapter(adapter)

    def infill(self, name: str | None, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions) -> Completion:
        # The FIM model takes every request, but may itself be named by one of its adapters.
        is_own = (named := self._named(name)) and named.model is self._catalog.fim
        model, adapter = self._loaded(name if is_own else self.fim_model or name, "generate")
        assert model.infiller
        return model.infiller.submit(infill, sampling, scheduling._replace(adapter=adapter))

    def load(self, name: str | None, task: str = "generate") -> Pipeline:
        self._key.require_admin("Loading a model")
        self._needs_room = False
        return self.find(name, task)

    def unload(self, name: str | None) -> ServedModel:
        self._key.require_admin("Unloading a model")
        model = self._select(name, "generate").model
        if name and not self._named(name):
            raise RequestError(
                f"model was not found: unloading needs its exact name, {model.name}",
                param="model",
                code="model_not_found",
            )
        if model.spec.external:
            message = f"{model.name} cannot be unloaded, since this server did not start its engines"
            raise RequestError(message, param="model", code="conflict")
        self._catalog.loader.unload(model)
        return model

    def load_adapter(self, model: str | None, name: str, source: str, *, replace: bool) -> ModelInfo:
        self._key.require_admin("Loading an adapter")
        check_adapter_name(name, "lora_name")
        base = self._loaded(model, "generate").model
        assert base.pipeline
        with self._catalog.adapter_lock:
            if (named := self._named(name)) and named != (base, name):
                raise RequestError(f"lora_name is taken by {named.adapter or named.model.name}", param="lora_name")
            try:
                path = locate_adapter(source, download=False)
                base.adapters.load(base.pipeline.engine, name, path, replace=replace)
            except ModelError as error:
                raise RequestError(f"The adapter cannot be loaded: {error}", param="lora_path") from None
            if problem := base.pipeline.template_mismatch(name):
                warn("omitted_content", "lora_path", problem)
        log.info("Loaded the adapter %s for %s", name, base.name)
        return _info(base, name)

    def unload_adapter(self, name: str) -> None:
        self._key.require_admin("Unloading an adapter")
        with self._catalog.adapter_lock:
            if not (named := self._named(name)) or named.adapter is None:
                raise RequestError("lora_name is not a loaded adapter", param="lora_name", code="model_not_found")
            named.model.adapters.unload(named.model.engine, named.adapter)
        log.info("Unloaded the adapter %s", named.adapter)

    def _served(self) -> list[ServedModel]:
        if self._catalog.draining:
            raise EngineError("The server is shutting down", code="engine_unavailable")
        if not self._catalog.ready:
            raise EngineError("The model is still loading", code="engine_unavailable")
        return self._catalog.models

    def _named(self, name: str | None) -> _Selection | None:
        models = self._served()
        names = {one: _Selection(model) for model in models for one in (model.name, *model.aliases)}
        names |= {one: _Selection(model, one) for model in models for one in model.adapters.by_name}
        return names[found] if name and (found := match_name(name, names)) else None

    def _select(self, name: str | None, task: str) -> _Selection:
        if named := self._named(name):
            return named
        if ".." in (name or "").split("/"):
            raise RequestError("model is the id of a served model, never a path", param="model")
        main = [model for model in self._served() if model.spec.main]
        candidates = main if len(main) == 1 else [model for model in main if task in model.engine_info.features]
        # An unknown name may be that of an adapter that was misspelt or has been unloaded.
        if len(candidates) == 1 and not (name and candidates[0].adapters.ever_used):
            return _Selection(candidates[0])
        names = ", ".join(model.name for model in self.list_models())
        raise RequestError(f"model must be one of {names}", param="model", code="model_not_found")

    def _loaded(self, name: str | None, task: str) -> _Selection:
        model, _ = selection = self._select(name, task)
        if self.keep_alive is not None and not self._key.admin:
            warn_ignored("keep_alive", "it needs an admin key")
        with self._lock:
            if self._closed:
                raise EngineError("The request has ended", code="engine_unavailable")
            if model not in self._held:
                self._held.add(model)
                self._catalog.loader.hold(model)
            if loading := self._catalog.loader.load(model, self.keep_alive if self._key.admin else None):
                raise NotLoadedError(loading)
        if self._needs_room and model.engine:
            model.engine.check_room()
        return selection
