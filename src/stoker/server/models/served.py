"""One model that a server offers, whether it is loaded or not."""

import math
import time
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path

from stoker.engine_client.supervisor import Supervisor
from stoker.generation.input.processor import InputProcessor
from stoker.generation.pipeline import Pipeline, compile_template
from stoker.models.hub.installed import stored_size
from stoker.models.reader import Summary, open_checkpoint, summarize
from stoker.models.tokenizers.loading import open_tokenizer
from stoker.protocol.engine import EngineInfo
from stoker.server.models.memory import MemoryEstimate
from stoker.server.models.specs import ModelSpec
from stoker.tasks.infill import Infiller


class ServedModel:
    """Only the `Loader` changes it, under its lock."""

    def __init__(self, entry: ModelSpec) -> None:
        self.entry = entry
        self.name, self.path, self.aliases = entry.model.name, entry.model.path, entry.aliases
        self.engine: Supervisor | None = None  # from its start, which is before there is a pipeline
        self.pipeline: Pipeline | None = None
        self.infiller: Infiller | None = None
        self.loading: Future[None] | None = None
        self.users = 0  # requests that have found it and not ended
        self.last_used = time.monotonic()
        self.keep_alive = entry.keep_alive
        self.claim = 0  # the bytes that it has been promised
        self.error: str | None = None  # of the last attempt to load it
        self._last_load: tuple[EngineInfo, int] | None = None
        self._abilities: frozenset[str] | None = None

    def fill(self, pipeline: Pipeline, fim_deadline_seconds: float | None) -> None:
        pipeline.input_processor.sampling_defaults = {
            **pipeline.input_processor.sampling_defaults,
            **self.entry.sampling,
        }
        self._last_load, self.error = (pipeline.engine_info, pipeline.context), None
        self.infiller, self.engine = Infiller(pipeline, fim_deadline_seconds), pipeline.engine
        self.pipeline, self.last_used = pipeline, time.monotonic()

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.path, self.entry.options)

    @cached_property
    def demand(self) -> MemoryEstimate:
        footprint, options = self.summary.footprint, self.entry.options
        if options.draft_model:
            footprint = footprint._replace(weights=footprint.weights + stored_size(Path(options.draft_model)))
        return MemoryEstimate(self.name, footprint, options)

    @property
    def status(self) -> str:
        if self.pipeline:
            return "loaded" if self.keep_alive else "unloading"
        return "loading" if self.loading else "unloaded"

    @property
    def idle_seconds_left(self) -> float:
        """Its time does not run while it is in use."""
        return self.keep_alive - (0 if self.users else time.monotonic() - self.last_used)

    @property
    def expires_at(self) -> float | None:
        left = self.idle_seconds_left
        return time.time() + left if self.pipeline and math.isfinite(left) else None

    @property
    def offer(self) -> EngineInfo:
        if self._last_load:
            return self._last_load[0]
        runtime = self.entry.options.runtime
        return EngineInfo(
            runtime="" if runtime == "auto" else runtime, device="", features=[self.summary.task or "generate"]
        )

    @property
    def context(self) -> int:
        return self._last_load[1] if self._last_load else self.entry.options.context or self.summary.footprint.context

    @property
    def sampling_defaults(self) -> dict[str, float | int]:
        return {**self.summary.sampling_defaults, **self.entry.sampling}

    def abilities(self, *, read_files: bool) -> frozenset[str]:
        pipeline = self.pipeline
        if self._abilities is None and (pipeline or read_files):
            input_processor = pipeline.input_processor if pipeline else self._read_input_processor()
            self._abilities = input_processor.features | ({"insert"} if input_processor.tokenizer.fim else set())
        return self._abilities or frozenset()

    def _read_input_processor(self) -> InputProcessor:
        checkpoint = open_checkpoint(self.path)
        tokenizer = open_tokenizer(checkpoint)
        template = compile_template(tokenizer, self.entry.template, self.path)
        return InputProcessor(tokenizer, template, checkpoint.vocab_size, self.context, {})
