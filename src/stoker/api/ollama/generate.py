"""POST /api/generate"""

from typing import Any

from stoker.api.dialect import Models, known_as, take
from stoker.api.ollama.exchange import OllamaExchange
from stoker.api.ollama.options import take_think
from stoker.errors import RequestError
from stoker.generation.completion import Completion
from stoker.generation.conversation import check_chat
from stoker.generation.infill import Infill
from stoker.generation.request import Chat, Raw


class GenerateExchange(OllamaExchange):
    def _take_prompt(self, fields: dict[str, Any]) -> Chat | Raw | None:
        self._prompt, self._suffix, system = (take(fields, name, str) or "" for name in ("prompt", "suffix", "system"))
        raw, thinking = take(fields, "raw", bool), take_think(fields)
        if raw and (system or self._suffix):
            name = "system" if system else "suffix"
            raise RequestError(f"{name} cannot be combined with raw", param=name)
        if self._suffix and system:
            raise RequestError("system cannot be combined with suffix", param="system")
        if not (self._prompt or self._suffix):
            return None
        if raw or self._suffix:
            return Raw([self._prompt])
        turns = [{"role": role, "content": text} for role, text in (("system", system), ("user", self._prompt)) if text]
        return check_chat(turns, **thinking)

    def submit(self, models: Models) -> Completion:
        if self.request and self._suffix:
            infill = Infill(self._prompt, self._suffix, constraint=self.request.constraint)
            return models.infill(self.model, infill, self.request.sampling)
        with known_as({"messages": "prompt"}):
            return super().submit(models)

    def _output(self, text: str, reasoning: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        return {"response": text, "thinking": reasoning} if reasoning else {"response": text}
