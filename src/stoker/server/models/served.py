"""One served model: what its files say, and its state in this server."""

import math
import time
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any

from stoker.api.models import Kind
from stoker.engine_client.model_files import ModelFiles
from stoker.engine_client.supervisor import Supervisor
from stoker.errors import RequestError
from stoker.generation.adapters import Adapters
from stoker.generation.input.processor import InputProcessor
from stoker.generation.pipeline import Pipeline, compile_template
from stoker.generation.preset import Preset
from stoker.models.hub.installed import stored_size
from stoker.models.offload import may_offload
from stoker.models.reader import Summary, open_checkpoint, summarize
from stoker.models.tokenizers.loading import open_tuned_tokenizer
from stoker.protocol.engine import EngineInfo
from stoker.server.models.memory import MemoryEstimate
from stoker.server.models.specs import ModelSpec
from stoker.server.models.watch import cached_repository
from stoker.tasks.infill import Infiller


class ServedModel:
    """Implements `ModelInfo`. Only the `Loader` changes it, under its lock."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.name = spec.model.name
        self.path = spec.model.path
        self.own_files = spec.model.own_files
        self.aliases = spec.aliases
        self.kind: Kind = "model"
        self.parent: str | None = None
        self.preset: Preset | None = None
        self.adapters = Adapters(spec.options.adapters)
        self.engine: Supervisor | None = None  # Set when the engine starts, before `pipeline` is.
        self.pipeline: Pipeline | None = None
        self.infiller: Infiller | None = None
        self.loading: Future[None] | None = None
        self.leases = 0  # The number of requests that hold it.
        self.last_used = time.monotonic()
        self.keep_alive = spec.keep_alive
        self.reserved = 0  # In bytes.
        self.error: str | None = None
        self.retry_at = 0.0  # After a failed load, the loader does not try again by itself before this time.
        self.retired = False  # It is no longer offered, and is unloaded once its requests have ended.
        self.withdrawn = False  # Its files are being deleted, so it takes no request.
        self.files = ModelFiles(self.path)
        self._last_load: tuple[EngineInfo, int] | None = None
        self._text_features: frozenset[str] | None = None

    def set_loaded(self, pipeline: Pipeline) -> None:
        pipeline.bounds_requests = True
        processor = pipeline.input_processor
        processor.sampling_defaults = {**processor.sampling_defaults, **self.spec.sampling}
        self._last_load = (pipeline.engine_info, pipeline.context)
        self.error = self._text_features = None
        self.infiller = Infiller(pipeline, self.spec.fim_deadline)
        self.engine = pipeline.engine
        self.adapters = pipeline.adapters
        self.last_used = time.monotonic()
        self.pipeline = pipeline

    def check_not_withdrawn(self) -> None:
        if self.withdrawn:
            raise RequestError(f"model {self.name} is being deleted", param="model", code="model_not_found")

    def refresh(self) -> None:
        """Drops what was read from files that have since been replaced. Only the loading thread calls it."""
        if self.files.changed():
            files = ModelFiles(self.path)
            self.summary = summarize(self.path, self.spec.options)
            vars(self).pop("estimate", None)
            self.files = files

    @property
    def needs_reload(self) -> bool:
        """True if its supervisor has closed itself. Until a reload succeeds, the old pipeline reports the outage."""
        return self.pipeline is not None and self.pipeline.engine.closed and not self.spec.external

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.path, self.spec.options)

    @cached_property
    def estimate(self) -> MemoryEstimate:
        footprint = self.summary.footprint
        options = self.spec.options
        if options.draft_model:
            footprint = footprint._replace(weights=footprint.weights + stored_size(Path(options.draft_model)))
        footprint = footprint._replace(weights=footprint.weights + sum(map(stored_size, self.spec.adapter_paths)))
        return MemoryEstimate(self.name, footprint, options)

    @property
    def size(self) -> int:
        return self.summary.size

    @property
    def memory(self) -> int:
        return self.estimate.total(self.estimate.least_kv)

    @property
    def deletable(self) -> bool:
        return self.spec.origin != "named" and bool(cached_repository(self.own_files))

    @property
    def may_offload(self) -> bool:
        return not self.spec.external and may_offload(self.estimate.footprint, self.spec.options)

    def fits(self, limit: int) -> bool:
        """Only a load measures what would go on a GPU, so a model that may use one is taken to fit."""
        return bool(self.pipeline) or self.spec.external or self.memory <= limit or self.may_offload

    @property
    def status(self) -> str:
        if self.pipeline and not self.needs_reload:
            return "loaded" if self.keep_alive else "unloading"
        return "loading" if self.loading else "unloaded"

    @property
    def idle_seconds_left(self) -> float:
        """The idle timer does not run while the model is in use."""
        return (0 if self.retired else self.keep_alive) - (0 if self.leases else time.monotonic() - self.last_used)

    @property
    def expires_at(self) -> float | None:
        left = self.idle_seconds_left
        return time.time() + left if self.pipeline and math.isfinite(left) else None

    @property
    def engine_info(self) -> EngineInfo:
        if self._last_load:
            return self._last_load[0]
        runtime = self.summary.runtime if self.spec.options.runtime == "auto" else self.spec.options.runtime
        tasks = ["generate", "rerank"] if self.summary.also_reranks else [self.summary.task or "generate"]
        return EngineInfo(runtime=runtime, device="", features=tasks)

    @property
    def context(self) -> int:
        if self._last_load:
            return self._last_load[1]
        footprint = self.summary.footprint
        return footprint.required_context(self.spec.options) or footprint.context

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        return {**self.summary.sampling_defaults, **self.spec.sampling}

    def text_features(self, *, read_files: bool) -> frozenset[str]:
        pipeline = self.pipeline  # Another thread may unload it.
        if self._text_features is None and (pipeline or read_files):
            processor = pipeline.input_processor if pipeline else self._read_input_processor()
            self._text_features = processor.features | ({"insert"} if processor.tokenizer.fim else set())
        return self._text_features or frozenset()

    def _read_input_processor(self) -> InputProcessor:
        checkpoint = open_checkpoint(self.path)
        tokenizer = open_tuned_tokenizer(checkpoint, self.spec.model.adapter)
        template = compile_template(tokenizer, self.spec.template, self.path)
        return InputProcessor(tokenizer, template, checkpoint.vocab_size, self.context, {})
