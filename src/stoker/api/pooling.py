"""Embeddings in OpenAI's and Ollama's formats, and reranking in the format that Cohere and Jina share."""

import base64
import time
import uuid
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Required

import msgspec

from stoker.api.body import Absent, BodyDecoder, KeepAliveBody, ModelBody
from stoker.api.dialect import GenerationRoute, Handler
from stoker.api.keep_alive import parse_keep_alive
from stoker.api.models import Models
from stoker.api.ollama.request import model_name
from stoker.api.peer_fields import ADAPTER_FIELDS
from stoker.api.replies import warnings_field
from stoker.checks import MAX_COUNTED_LENGTH, countable, require_at_most
from stoker.errors import RequestError
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.tasks.pooling import MAX_INPUTS, Dimensions, PoolingPipeline, ranking

_EMBEDDINGS_UNSUPPORTED = {
    **ADAPTER_FIELDS,
    "stream": (False,),
    "add_special_tokens": (True,),
    **dict.fromkeys(("truncate_prompt_tokens", "normalize", "embd_normalize", "messages", "input_type", "task"), ()),
}
_RERANK_UNSUPPORTED = {
    **ADAPTER_FIELDS,
    "rank_fields": (["text"],),
    "max_chunks_per_doc": (1,),
    "return_embeddings": (False,),
    **dict.fromkeys(("max_tokens_per_doc", "max_doc_length", "truncate_prompt_tokens"), ()),
}


class EmbedOptions(ModelBody, total=False):
    truncate: bool
    dimensions: Dimensions


class EmbeddingsBody(EmbedOptions, total=False):
    input: Required[str | list[str | int | list[int]]]  # Token ids are decoded only to be refused with advice.
    encoding_format: Literal["float", "base64"]


class OllamaEmbedBody(EmbedOptions, KeepAliveBody, total=False):
    input: Annotated[str | list[str], Absent(("", []))]


class LegacyEmbedBody(EmbedOptions, KeepAliveBody, total=False):
    prompt: Annotated[str, Absent(("",))]


class Document(msgspec.Struct):
    text: str


class RerankBody(ModelBody, total=False):
    query: Required[str]
    documents: Required[list[str | Document]]
    top_n: Annotated[int, msgspec.Meta(ge=1)]
    return_documents: bool
    truncate: bool


def _read_texts(value: str | list[str], name: str) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not 0 < len(texts) <= MAX_INPUTS:
        raise RequestError(f"{name} must have 1 to {MAX_INPUTS} texts", param=name)
    require_at_most(sum(map(len, texts)), MAX_COUNTED_LENGTH, name, "characters")
    return texts


class EmbedHandler(Handler):
    field = "input"  # The body's field that holds the texts.
    truncates_by_default = False

    def _read(self, body: Any) -> None:
        self._texts = _read_texts(body[self.field], self.field) if self.field in body else []
        self._truncate = body.get("truncate", self.truncates_by_default)
        self._dimensions = body.get("dimensions")

    def submit(self, models: Models) -> Completion | bytes:
        self._pooler = PoolingPipeline(models.find(self.model, "embed"), "embed", self.scheduling)
        inputs = self._pooler.texts(self._texts, self.field, truncate=self._truncate, dimensions=self._dimensions)
        return self._pooler.submit(inputs, self.field)


class EmbeddingsHandler(EmbedHandler):
    def _read(self, body: EmbeddingsBody) -> None:
        if isinstance(body["input"], list) and not all(isinstance(one, str) for one in body["input"]):
            # Clients make such ids with OpenAI's vocabulary, so the vectors would be meaningless.
            message = "input must be text, not token ids. In LangChain, set check_embedding_ctx_length=False"
            raise RequestError(message, param="input", code="unsupported_parameter")
        super()._read(body)
        self._base64 = body.get("encoding_format") == "base64"

    def reply(self, reply: Reply) -> bytes:
        rows = self._pooler.vectors(reply, self._dimensions)
        vectors = [base64.b64encode(row.tobytes()).decode() for row in rows] if self._base64 else _as_json(rows)
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)]
        return _encode(reply, object="list", data=data)


class OllamaEmbedHandler(EmbedHandler):
    truncates_by_default = True  # as Ollama does

    def _read(self, body: OllamaEmbedBody | LegacyEmbedBody) -> None:
        super()._read(body)
        self.model = model_name(self.model)
        self._started = time.monotonic_ns()
        self._keep_alive = parse_keep_alive(body.get("keep_alive"))

    def submit(self, models: Models) -> Completion | bytes:
        """A request without text only loads or unloads the model."""
        models.keep_alive = self._keep_alive
        if self._texts:
            return super().submit(models)
        if self._keep_alive == 0:
            return self._body(models.unload(self.model).name, [], 0, warnings_field())
        pipeline = models.load(self.model, "embed")
        PoolingPipeline(pipeline, "embed", self.scheduling)  # This raises unless it is an embedding model.
        return self._body(pipeline.name, [], 0, warnings_field())

    def reply(self, reply: Reply) -> bytes:
        vectors = self._pooler.vectors(reply, self._dimensions, unit=self.field == "input")
        return self._body(reply.model, _as_json(vectors), reply.usage.prompt_tokens, warnings_field(reply))

    def _body(self, model: str, vectors: list[msgspec.Raw], tokens: int, extras: dict[str, Any]) -> bytes:
        counts = {"total_duration": time.monotonic_ns() - self._started, "prompt_eval_count": tokens}
        return msgspec.json.encode({"model": model, "embeddings": vectors, **counts, **extras})


class LegacyEmbedHandler(OllamaEmbedHandler):
    field = "prompt"

    def _body(self, model: str, vectors: list[msgspec.Raw], tokens: int, extras: dict[str, Any]) -> bytes:
        return msgspec.json.encode({"embedding": vectors[0] if vectors else [], **extras})


class RerankHandler(Handler):
    def _read(self, body: RerankBody) -> None:
        self._query = countable(body["query"], "query")
        texts = [one if isinstance(one, str) else one.text for one in body["documents"]]
        self._documents = _read_texts(texts, "documents")
        self._top_n = body.get("top_n")
        self._returns_documents = body.get("return_documents", True)
        self._truncate = body.get("truncate", False)

    def submit(self, models: Models) -> Completion:
        pooler = PoolingPipeline(models.find(self.model, "rerank"), "rerank", self.scheduling)
        return pooler.submit(pooler.pairs(self._query, self._documents, truncate=self._truncate), "documents")

    def reply(self, reply: Reply) -> bytes:
        results = [
            {"index": position, "relevance_score": score}
            | ({"document": {"text": self._documents[position]}} if self._returns_documents else {})
            for position, score in ranking(reply, self._top_n)
        ]
        return _encode(reply, id=uuid.uuid4().hex, results=results)


def _as_json(rows: Iterable[Any]) -> list[msgspec.Raw]:
    """Writes a row at a time, since Python's floats take more memory than their text."""
    return [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in rows]


def _encode(reply: Reply, **fields: Any) -> bytes:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply.usage.prompt_tokens)
    return msgspec.json.encode(fields | {"model": reply.model, "usage": usage} | warnings_field(reply))


_EMBEDDINGS = BodyDecoder(EmbeddingsBody, _EMBEDDINGS_UNSUPPORTED, {"user"})
_RERANK = BodyDecoder(RerankBody, _RERANK_UNSUPPORTED, {"user", "priority"})
ROUTES = [
    GenerationRoute("/v1/embeddings", "Embed texts", _EMBEDDINGS, EmbeddingsHandler),
    GenerationRoute("/v1/rerank", "Rank documents", _RERANK, RerankHandler),
    GenerationRoute("/v2/rerank", "Rank documents", _RERANK, RerankHandler),  # Cohere's current SDK calls it.
]
_EMBED = BodyDecoder(OllamaEmbedBody, ignored={"options"})
_LEGACY = BodyDecoder(LegacyEmbedBody, ignored={"options"})
OLLAMA_ROUTES = [
    GenerationRoute("/api/embed", "Embed texts (Ollama)", _EMBED, OllamaEmbedHandler),
    GenerationRoute("/api/embeddings", "Embed one text (Ollama)", _LEGACY, LegacyEmbedHandler),
]
