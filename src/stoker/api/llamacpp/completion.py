"""POST /completion"""

from typing import Any

from stoker.api.dialect import Models, required
from stoker.api.llamacpp.exchange import LlamaCppExchange
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions, check_raw
from stoker.tasks.line_limits import LineLimiter


class CompletionExchange(LlamaCppExchange):
    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self._raw = check_raw(required(fields, "prompt"), echo=False)
        super().__init__(fields, scheduling)

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model)
        limiter = LineLimiter(
            self._limits, pipeline.input_processor.tokenizer, len(self._raw.prompts) * (self._sampling.get("n") or 1)
        )
        request = self._scheduling.request(self._raw, self._sampling, constraint=self._constraint)
        return pipeline.submit(request, transform=lambda frame: self._watch(limiter(frame)))
