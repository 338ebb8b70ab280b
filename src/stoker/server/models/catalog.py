"""The catalog of served models, which is what the rest of the server sees of this package."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import EngineError, ModelError
from stoker.generation.pipeline import Pipeline
from stoker.models.hub.locate import Located
from stoker.server.keys import NO_KEY, Key
from stoker.server.models.lease import Lease
from stoker.server.models.loader import Loader
from stoker.server.models.names import Names
from stoker.server.models.offered import OfferedModels
from stoker.server.models.served import ServedModel
from stoker.server.models.specs import ModelSpec, ServeArgs


class Catalog:
    """Serves requests once `open` has returned. `engine` is the first model's, if the caller has started it.

    Given the `args` that the specs came from, its list follows the disk. The list may be empty.
    """

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        engine: Supervisor | None = None,
        memory: int | None = None,
        args: ServeArgs | None = None,
    ) -> None:
        self.loader = Loader([ServedModel(spec) for spec in specs], memory)
        if engine:
            self.models[0].engine = engine
        self.created = int(time.time())
        self.ready = self.draining = False
        self._offered = OfferedModels(self.loader, args)
        self._names = Names(self._offered, self._check_serving)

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
        for model in initial:
            if model.spec.serves_fim and model.infiller and not model.infiller.supported:
                raise ModelError(f"{model.name} cannot be the FIM model: its tokenizer has no FIM tokens")
            self.loader.release(model)
        self.loader.start()
        self.ready = True

    @property
    def models(self) -> Sequence[ServedModel]:
        """The offered models, as of the last rescan."""
        return self.loader.offered

    @property
    def pipelines(self) -> dict[str, Pipeline]:
        """While a name's old and new files are both loaded, this has the new."""
        return {model.name: pipeline for model in self.loader.models if (pipeline := model.pipeline)}

    @property
    def status(self) -> str:
        if self.draining:
            return "draining"
        if not self.ready:
            return "loading"
        # A pulled model does not make up for the ones that the server was started with.
        models = [model for model in self.models if model.spec.origin != "pulled"]
        main = [model.pipeline for model in [one for one in models if one.spec.main] or models]
        return "unavailable" if main and all(pipeline and not pipeline.engine.alive for pipeline in main) else "ok"

    def lease(self, key: Key = NO_KEY, *, needs_room: bool = False) -> Lease:
        return Lease(self._names, self.loader, self.created, key, needs_room)

    def rescan(self) -> None:
        """Updates the list from the disk. This and the next two block, so the event loop must not call them."""
        self._offered.rescan()

    def offer(self, located: Located) -> ServedModel:
        """Adds a model that was pulled through this server. Raises ModelError if it cannot be served."""
        return self._offered.offer(located)

    def withdrawn(self, is_deleted: Callable[[Path], bool]) -> AbstractContextManager[None]:
        """Keeps models unloaded while the caller deletes their files. Raises if one of them has to stay."""
        return self._offered.withdrawn(is_deleted)

    def _check_serving(self) -> None:
        if self.draining:
            raise EngineError("The server is shutting down", code="engine_unavailable")
        if not self.ready:
            raise EngineError("The model is still loading", code="engine_unavailable")
