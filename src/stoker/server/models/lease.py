"""One request's access to the served models."""

import logging
import threading
from concurrent.futures import Future

from msgspec import structs

from stoker.api.models import ModelInfo
from stoker.errors import EngineError, ModelError, RequestError
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.preset import Preset
from stoker.generation.request.types import Sampling, SchedulingOptions
from stoker.models.hub.locate import locate_adapter
from stoker.options import check_adapter_name
from stoker.request_warnings import warn, warn_ignored
from stoker.server.keys import Key
from stoker.server.models.loader import Loader
from stoker.server.models.names import Names, Selection
from stoker.server.models.preset_store import check_preset_name, delete_preset, write_preset
from stoker.server.models.served import ServedModel
from stoker.tasks.infill import Infill

log = logging.getLogger(__name__)


class NotLoadedError(Exception):
    """Raised instead of blocking a worker thread. The endpoint awaits `loading`, then runs the route again."""

    def __init__(self, loading: Future[None]) -> None:
        self.loading = loading


class Lease:
    """Implements `Models` for one request. The models that it finds stay loaded until it is closed.

    With `needs_room`, a model whose queue is full refuses the request before any time is spent on its prompt.
    """

    def __init__(self, names: Names, loader: Loader, created: int, key: Key, needs_room: bool) -> None:
        self.created = created
        self.fim_model = next((model.name for model in loader.offered if model.spec.serves_fim), None)
        self.keep_alive: float | None = None
        self._names = names
        self._loader = loader
        self._key = key
        self._needs_room = needs_room
        self._selected: dict[tuple[str | None, str], Selection] = {}
        self._held: set[ServedModel] = set()
        self._closed = False
        self._lock = threading.Lock()  # A worker thread can outlive a request whose client has disconnected.

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._held:
                self._loader.release(self._held.pop())

    @property
    def memory_limit(self) -> int:
        return self._loader.memory_limit

    def list_models(self) -> list[ModelInfo]:
        return [selection.info for selection in self._names.listed()]

    def describe(self, name: str | None, task: str = "generate") -> ModelInfo:
        selection = self._names.select(name, task)
        selection.model.check_not_withdrawn()  # A batch asks this to tell whether it must wait for its model.
        return selection.info

    def describe_exactly(self, name: str, param: str = "model") -> ModelInfo:
        return self._names.require(name, param).info

    def find(self, name: str | None, task: str = "generate") -> Pipeline:
        model, adapter, preset = self._loaded(name, task)
        assert model.pipeline
        return model.pipeline.with_adapter(adapter).with_preset(preset)

    def infill(self, name: str | None, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions) -> Completion:
        # The FIM model takes every request, but may itself be named by one of its adapters or presets.
        is_own = (named := self._names.find(name)) and named.model.spec.serves_fim
        model, adapter, preset = self._loaded(name if is_own else self.fim_model or name, "generate")
        assert model.infiller
        return model.infiller.submit(infill, sampling, scheduling._replace(adapter=adapter), preset)

    def load(self, name: str | None, task: str = "generate") -> Pipeline:
        self._key.require_admin("Loading a model")
        self._needs_room = False
        return self.find(name, task)

    def unload(self, name: str | None) -> ServedModel:
        self._key.require_admin("Unloading a model")
        model = self._names.select(name, "generate").model
        if name and not self._names.find(name):
            raise RequestError(
                f"model was not found: unloading needs its exact name, {model.name}",
                param="model",
                code="model_not_found",
            )
        if model.spec.external:
            message = f"{model.name} cannot be unloaded, since this server did not start its engines"
            raise RequestError(message, param="model", code="conflict")
        self._loader.unload(model)
        return model

    def load_adapter(self, model: str | None, name: str, source: str, *, replace: bool) -> ModelInfo:
        self._key.require_admin("Loading an adapter")
        check_adapter_name(name, "lora_name")
        base = self._loaded(model, "generate").model
        assert base.pipeline
        with self._names.lock:
            if (named := self._names.find(name)) and named != Selection(base, name):
                raise RequestError(f"lora_name is taken by {named.name}", param="lora_name")
            try:
                path = locate_adapter(source, download=False)
                base.adapters.load(base.pipeline.engine, name, path, replace=replace)
            except ModelError as error:
                raise RequestError(f"The adapter cannot be loaded: {error}", param="lora_path") from None
            if problem := base.pipeline.template_mismatch(name):
                warn("omitted_content", "lora_path", problem)
        log.info("Loaded the adapter %s for %s", name, base.name)
        return Selection(base, name).info

    def unload_adapter(self, name: str) -> None:
        self._key.require_admin("Unloading an adapter")
        with self._names.lock:
            if not (named := self._names.find_model(name)) or named.adapter is None:
                raise RequestError("lora_name is not a loaded adapter", param="lora_name", code="model_not_found")
            named.model.adapters.unload(named.model.engine, named.adapter)
        log.info("Unloaded the adapter %s", named.adapter)

    def save_preset(self, preset: Preset, param: str = "model") -> None:
        self._key.require_admin("Making a preset")
        preset = structs.replace(preset, name=check_preset_name(preset.name, param))
        with self._names.lock:
            self._names.check_free_for_preset(preset.name, param)
            write_preset(preset)
        log.info("Saved the preset %s for %s", preset.name, preset.base)

    def delete_preset(self, name: str) -> bool:
        self._key.require_admin("Deleting a model")
        if self._names.find_model(name) or not delete_preset(name):
            return False
        log.info("Deleted the preset %s", name)
        return True

    def _loaded(self, name: str | None, task: str) -> Selection:
        # A request that has waited for a load keeps its model, even if the name has moved to newer files meanwhile.
        selection = self._selected.get((name, task)) or self._names.select(name, task)
        self._selected[name, task] = selection
        model = selection.model
        if self.keep_alive is not None and not self._key.admin:
            warn_ignored("keep_alive", "it needs an admin key")
        with self._lock:
            if self._closed:
                raise EngineError("The request has ended", code="engine_unavailable")
            if model not in self._held:
                self._loader.hold(model)
                self._held.add(model)
            if loading := self._loader.load(model, self.keep_alive if self._key.admin else None):
                raise NotLoadedError(loading)
        if self._needs_room and model.engine:
            model.engine.check_room()
        return selection
