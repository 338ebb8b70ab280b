"""POST /v1/embeddings in OpenAI's format, and /v1/rerank in the format that Cohere and Jina share."""

import base64
import uuid
from typing import Annotated, Any, Literal, Required

import msgspec

from stoker.api.body import BodyDecoder, ModelBody
from stoker.api.dialect import GenerationRoute, Handler, Models
from stoker.checks import countable
from stoker.errors import RequestError
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.pooling import MAX_INPUTS, Dimensions, PoolingPipeline, check_texts, ranking

_EMBEDDINGS_UNSUPPORTED = {
    "stream": (False,),
    "add_special_tokens": (True,),
    **dict.fromkeys(("truncate_prompt_tokens", "normalize", "embd_normalize", "messages", "input_type", "task"), ()),
}
_RERANK_UNSUPPORTED = {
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


class Document(msgspec.Struct):
    text: str


class RerankBody(ModelBody, total=False):
    query: Required[str]
    documents: Required[list[str | Document]]
    top_n: Annotated[int, msgspec.Meta(ge=1)]
    return_documents: bool
    truncate: bool


def read_texts(value: Any, name: str) -> list[str]:
    if isinstance(value, list) and not 0 < len(value) <= MAX_INPUTS:
        raise RequestError(f"{name} must have 1 to {MAX_INPUTS} texts", param=name)
    texts = check_texts(value, name)
    countable("".join(texts), name)
    return texts


class EmbedHandler(Handler):
    """The base of the embedding routes in every dialect. A subclass sets `_texts`."""

    field = "input"
    _texts: list[str]

    def __init__(self, body: EmbedOptions, scheduling: SchedulingOptions) -> None:
        super().__init__(body, scheduling)
        self._truncate = body.get("truncate", False)
        self._dimensions = body.get("dimensions")

    def submit(self, models: Models) -> Completion:
        self._pooler = PoolingPipeline(models.find(self.model, "embed"), "embed", self.scheduling)
        inputs = self._pooler.texts(self._texts, self.field, truncate=self._truncate, dimensions=self._dimensions)
        return self._pooler.submit(inputs, self.field)


class EmbeddingsHandler(EmbedHandler):
    def __init__(self, body: EmbeddingsBody, scheduling: SchedulingOptions) -> None:
        super().__init__(body, scheduling)
        if isinstance(body["input"], list) and not all(isinstance(one, str) for one in body["input"]):
            # Clients make such ids with OpenAI's vocabulary, so the vectors would be meaningless.
            message = "input must be text, not token ids. In LangChain, set check_embedding_ctx_length=False"
            raise RequestError(message, param="input", code="unsupported_parameter")
        self._texts = read_texts(body["input"], "input")
        self._base64 = body.get("encoding_format") == "base64"

    def reply(self, reply: Reply) -> bytes:
        rows = self._pooler.vectors(reply, self._dimensions)
        vectors = [base64.b64encode(row.tobytes()).decode() for row in rows] if self._base64 else rows.tolist()
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)]
        return _encode(reply, object="list", data=data)


class RerankHandler(Handler):
    def __init__(self, body: RerankBody, scheduling: SchedulingOptions) -> None:
        super().__init__(body, scheduling)
        self._query = countable(body["query"], "query")
        texts = [one if isinstance(one, str) else one.text for one in body["documents"]]
        self._documents = read_texts(texts, "documents")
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


def _encode(reply: Reply, **fields: Any) -> bytes:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply.usage.prompt_tokens)
    return msgspec.json.encode(fields | {"model": reply.model, "usage": usage})


_EMBEDDINGS = BodyDecoder(EmbeddingsBody, _EMBEDDINGS_UNSUPPORTED, {"user"})
_RERANK = BodyDecoder(RerankBody, _RERANK_UNSUPPORTED, {"user", "priority"})
ROUTES = [
    GenerationRoute("/v1/embeddings", "Embed texts", _EMBEDDINGS, EmbeddingsHandler),
    GenerationRoute("/v1/rerank", "Rank documents by relevance to a query", _RERANK, RerankHandler),
    GenerationRoute("/v2/rerank", "Rank documents, for Cohere's current SDK", _RERANK, RerankHandler),
]
