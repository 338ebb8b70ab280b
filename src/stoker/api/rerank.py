"""POST /v1/rerank, in the shape that Cohere and Jina share."""

import uuid
from typing import Annotated, Any

import msgspec

from stoker.api.dialect import Dialect, Generating, Models, dismiss_rest, required, take
from stoker.api.openai.errors import error_body
from stoker.api.vectors import VectorExchange, read_texts
from stoker.checks import checked, countable
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.pooling import PoolingPipeline, ranking

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "rank_fields": (["text"],),
    "max_chunks_per_doc": (1,),
    "return_embeddings": (False,),
    **dict.fromkeys(("max_tokens_per_doc", "max_doc_length", "truncate_prompt_tokens"), ()),
}


class _Document(msgspec.Struct):
    text: str


class RerankExchange(VectorExchange):
    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        super().__init__(fields, scheduling)
        self._query = countable(checked(required(fields, "query"), str, "query"), "query")
        documents = checked(required(fields, "documents"), list[str | _Document], "documents")
        self._documents = read_texts([one if isinstance(one, str) else one.text for one in documents], "documents")
        self._top_n: int | None = take(fields, "top_n", Annotated[int, msgspec.Meta(ge=1)])
        self._returns_documents = take(fields, "return_documents", bool) is not False
        dismiss_rest(fields, _UNSUPPORTED, {"user", "priority"})

    def submit(self, models: Models) -> Completion:
        pooler = PoolingPipeline(models.find(self.model, "rerank"), "rerank", self._scheduling)
        return pooler.submit(pooler.pairs(self._query, self._documents, truncate=self._truncate), "documents")

    def reply(self, reply: Reply) -> bytes:
        results = [
            {"index": position, "relevance_score": score}
            | ({"document": {"text": self._documents[position]}} if self._returns_documents else {})
            for position, score in ranking(reply, self._top_n)
        ]
        usage = {"prompt_tokens": reply.usage.prompt_tokens, "total_tokens": reply.usage.prompt_tokens}
        return msgspec.json.encode({"id": uuid.uuid4().hex, "model": reply.model, "results": results, "usage": usage})


# Cohere's present SDK calls the second.
DIALECT = Dialect([Generating("/v1/rerank", RerankExchange), Generating("/v2/rerank", RerankExchange)], error_body)
