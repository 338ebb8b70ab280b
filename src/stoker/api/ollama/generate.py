"""POST /api/generate"""

from typing import Any

from stoker.api.dialect import Models, known_as, take
from stoker.api.ollama.exchange import OllamaExchange
from stoker.api.ollama.images import with_images
from stoker.api.ollama.options import take_think
from stoker.errors import RequestError
from stoker.generation.output.completion import Completion
from stoker.generation.request.chat import check_chat
from stoker.generation.request.types import Chat, Raw
from stoker.tasks.infill import Infill


class GenerateExchange(OllamaExchange):
    def _take_prompt(self, fields: dict[str, Any]) -> Chat | Raw | None:
        self._prompt, self._suffix, system = (take(fields, name, str) or "" for name in ("prompt", "suffix", "system"))
        raw, thinking = take(fields, "raw", bool), take_think(fields)
        if raw and (system or self._suffix):
            name = "system" if system else "suffix"
            raise RequestError(f"{name} cannot be combined with raw", param=name)
        if self._suffix and system:
            raise RequestError("system cannot be combined with suffix", param="system")
        images = take(fields, "images", list[str])
        if images and (raw or self._suffix):
            raise RequestError(f"images cannot be combined with {'raw' if raw else 'suffix'}", param="images")
        if not (self._prompt or self._suffix or images):
            return None
        if raw or self._suffix:
            return Raw([self._prompt])
        contents = {"system": system, "user": with_images(self._prompt, images, "images")}
        return check_chat([{"role": role, "content": said} for role, said in contents.items() if said], **thinking)

    def submit(self, models: Models) -> Completion:
        if self.request and self._suffix:
            infill = Infill(self._prompt, self._suffix, constraint=self.request.constraint)
            return models.infill(self.model, infill, self.request.sampling, self._scheduling)
        with known_as({"messages": "prompt"}):
            return super().submit(models)

    def _output(self, text: str, reasoning: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        return {"response": text, "thinking": reasoning} if reasoning else {"response": text}
