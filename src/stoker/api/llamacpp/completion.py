"""POST /completion"""

from typing import Any

from stoker.api.dialect import Models, required
from stoker.api.llamacpp.exchange import LlamaCppExchange
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import Request, check_raw
from stoker.tasks.line_limits import LineLimiter


class CompletionExchange(LlamaCppExchange):
    def __init__(self, fields: dict[str, Any]) -> None:
        self._raw = check_raw(required(fields, "prompt"), echo=False)
        super().__init__(fields)

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model)
        limiter = LineLimiter(
            self._limits, pipeline.prompter.tokenizer, len(self._raw.prompts) * (self._sampling.get("n") or 1)
        )
        request = Request(self._raw, self._sampling, self._constraint)
        return pipeline.submit(request, stamp=lambda frame: self._watch(limiter(frame)))
