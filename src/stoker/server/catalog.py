"""The models that a server offers."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from stoker.errors import EngineError, ModelError, RequestError
from stoker.generation.completion import Completion
from stoker.generation.infill import Infill, Infiller
from stoker.generation.pipeline import Pipeline
from stoker.generation.request import Sampling


class Roles(NamedTuple):
    main: Sequence[str]  # the ids of the models that were named as arguments
    fim: str | None = None  # the id of the one that takes every fill-in-the-middle request
    fim_deadline_seconds: float | None = None


class Catalog:
    """Empty until every model has loaded."""

    def __init__(self, roles: Roles) -> None:
        self.pipelines: dict[str, Pipeline] = {}
        self.created = int(time.time())
        self.draining = False
        self._roles = roles
        self._infillers: dict[str, Infiller] = {}

    def open(self, pipelines: Sequence[Pipeline]) -> None:
        self._infillers = {one.name: Infiller(one, self._roles.fim_deadline_seconds) for one in pipelines}
        if self._roles.fim and not self._infillers[self._roles.fim].supported:
            raise ModelError(f"{self._roles.fim} cannot be the FIM model: its tokenizer has no markers for that")
        self.pipelines = {pipeline.name: pipeline for pipeline in pipelines}

    @property
    def status(self) -> str:
        if self.draining:
            return "draining"
        if not self.pipelines:
            return "loading"
        return "ok" if all(pipeline.engine.alive for pipeline in self.pipelines.values()) else "unavailable"

    def loaded(self) -> list[Pipeline]:
        if self.draining:
            raise EngineError("The server is shutting down", code="engine_unavailable")
        if not self.pipelines:
            raise EngineError("The model is still loading", code="engine_unavailable")
        return list(self.pipelines.values())

    def find(self, name: str | None) -> Pipeline:
        """A lone main model answers to any other name too, because agents send their own."""
        for pipeline in self.loaded():
            if pipeline.name == name:
                return pipeline
        if ".." in (name or "").split("/"):
            raise RequestError("model is the id of a served model, never a path", param="model")
        if len(self._roles.main) == 1:
            return self.pipelines[self._roles.main[0]]
        raise RequestError(f"model must be one of {', '.join(self.pipelines)}", param="model", code="model_not_found")

    def can_infill(self, model_name: str | None) -> bool:
        return self._infiller(model_name).supported

    def infill(self, model_name: str | None, infill: Infill, sampling: Sampling) -> Completion:
        return self._infiller(model_name).submit(infill, sampling)

    def _infiller(self, name: str | None) -> Infiller:
        pipeline = self.find(self._roles.fim or name)
        return self._infillers[pipeline.name]
