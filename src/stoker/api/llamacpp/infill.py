"""POST /infill"""

from typing import Any

from stoker.api.dialect import Models, required
from stoker.api.llamacpp.exchange import LlamaCppExchange
from stoker.checks import checked
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.infill import Infill
from stoker.text.fim import Chunk, Mode


class InfillExchange(LlamaCppExchange):
    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        prefix, suffix = (checked(required(fields, name), str, name) for name in ("input_prefix", "input_suffix"))
        mode = checked(fields.pop("fim_mode", None), Mode | None, "fim_mode")
        typed = checked(fields.pop("prompt", ""), str, "prompt")
        chunks = checked(fields.pop("input_extra", []), list[Chunk], "input_extra")
        super().__init__(fields, scheduling)
        self._infill = Infill(prefix, suffix, mode, typed, chunks, self._constraint, self._limits, self._watch)

    def submit(self, models: Models) -> Completion:
        return models.infill(self.model, self._infill, self._sampling, self._scheduling)
