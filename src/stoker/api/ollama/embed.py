"""POST /api/embed, and the older /api/embeddings. Unlike Ollama, they cut a long text only when asked to."""

import time
from typing import Any

import msgspec

from stoker.api.dialect import Models, dismiss_rest, take
from stoker.api.keep_alive import parse_keep_alive
from stoker.api.vectors import VectorExchange, read_texts
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.pooling import Dimensions, PoolingPipeline


class EmbedExchange(VectorExchange):
    field = "input"

    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        super().__init__(fields, scheduling)
        self._started = time.monotonic_ns()
        given = fields.pop(self.field, "")
        self._texts = [] if given in ("", []) else read_texts(given, self.field)
        self._dimensions: int | None = take(fields, "dimensions", Dimensions)
        self._keep_alive = parse_keep_alive(fields.pop("keep_alive", None))
        dismiss_rest(fields, {}, {"options"})

    def at_once(self, models: Models) -> bytes | None:
        """Without a text, it only loads the model."""
        models.keep_alive(self._keep_alive)
        self._pooler = PoolingPipeline(pipeline := models.find(self.model, "embed"), "embed", self._scheduling)
        return None if self._texts else self._body(pipeline.name, [], 0)

    def submit(self, models: Models) -> Completion:
        inputs = self._pooler.texts(self._texts, self.field, truncate=self._truncate, dimensions=self._dimensions)
        return self._pooler.submit(inputs, self.field)

    def reply(self, reply: Reply) -> bytes:
        vectors = self._pooler.vectors(reply, self._dimensions, unit=self.field == "input")
        return self._body(reply.model, vectors.tolist(), reply.usage.prompt_tokens)

    def _body(self, model: str, vectors: list[list[float]], tokens: int) -> bytes:
        counts = {"total_duration": time.monotonic_ns() - self._started, "prompt_eval_count": tokens}
        return msgspec.json.encode({"model": model, "embeddings": vectors, **counts})


class OlderEmbedExchange(EmbedExchange):
    field = "prompt"

    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        super().__init__(fields | {"prompt": take(fields, "prompt", str) or ""}, scheduling)

    def _body(self, model: str, vectors: list[list[float]], tokens: int) -> bytes:
        return msgspec.json.encode({"embedding": vectors[0] if vectors else []})
