"""POST /api/embed and the older /api/embeddings. Unlike Ollama, they truncate a long text only if asked to."""

import time

import msgspec

from stoker.api.body import BodyDecoder, KeepAliveBody
from stoker.api.dialect import GenerationRoute, Models
from stoker.api.keep_alive import parse_keep_alive
from stoker.api.pooling import EmbedHandler, EmbedOptions, read_texts
from stoker.generation.frames import Reply
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.pooling import PoolingPipeline


class OllamaEmbedBody(EmbedOptions, KeepAliveBody, total=False):
    input: str | list[str]


class LegacyEmbedBody(EmbedOptions, KeepAliveBody, total=False):
    prompt: str


class OllamaEmbedHandler(EmbedHandler):
    def __init__(self, body: OllamaEmbedBody | LegacyEmbedBody, scheduling: SchedulingOptions) -> None:
        super().__init__(body, scheduling)
        self._started = time.monotonic_ns()
        given = body.get(self.field)
        self._texts = read_texts(given, self.field) if given else []
        self._keep_alive = parse_keep_alive(body.get("keep_alive"))

    def immediate_reply(self, models: Models) -> bytes | None:
        """A request without text only loads the model."""
        models.set_keep_alive(self._keep_alive)
        if self._texts:
            return None
        pipeline = models.find(self.model, "embed")
        PoolingPipeline(pipeline, "embed", self.scheduling)  # This raises unless it is an embedding model.
        return self._body(pipeline.name, [], 0)

    def reply(self, reply: Reply) -> bytes:
        vectors = self._pooler.vectors(reply, self._dimensions, unit=self.field == "input")
        return self._body(reply.model, vectors.tolist(), reply.usage.prompt_tokens)

    def _body(self, model: str, vectors: list[list[float]], tokens: int) -> bytes:
        counts = {"total_duration": time.monotonic_ns() - self._started, "prompt_eval_count": tokens}
        return msgspec.json.encode({"model": model, "embeddings": vectors, **counts})


class LegacyEmbedHandler(OllamaEmbedHandler):
    field = "prompt"

    def _body(self, model: str, vectors: list[list[float]], tokens: int) -> bytes:
        return msgspec.json.encode({"embedding": vectors[0] if vectors else []})


_EMBED = BodyDecoder(OllamaEmbedBody, ignored={"options"})
_LEGACY = BodyDecoder(LegacyEmbedBody, ignored={"options"})
ROUTES = [
    GenerationRoute("/api/embed", "Embed texts, in Ollama's format", _EMBED, OllamaEmbedHandler),
    GenerationRoute("/api/embeddings", "Embed one text, in Ollama's older format", _LEGACY, LegacyEmbedHandler),
]
