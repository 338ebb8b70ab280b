"""`embed` and `rerank` in two steps, checking and running, so that the blocking and async methods share them."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from stoker.checks import checked, countable
from stoker.generation.frames import Reply
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import check_scheduling
from stoker.request_warnings import collect_warnings
from stoker.tasks.pooling import Dimensions, Embeddings, PoolingPipeline, Ranked, check_texts, ranking

Result = TypeVar("Result")


class PoolingCall(NamedTuple, Generic[Result]):
    pooling: PoolingPipeline
    inputs: Sequence[Any]
    name: str  # the argument to name in errors
    finish: Callable[[Reply], Result]

    def run(self) -> Result:
        return self.finish(self.pooling.run(self.inputs, self.name))

    async def run_async(self) -> Result:
        return await asyncio.to_thread(self.finish, await self.pooling.run_async(self.inputs, self.name))


def embed_call(
    pipeline: Pipeline, texts: Any, dimensions: Any, truncate: bool, priority: Any
) -> PoolingCall[Embeddings]:
    with collect_warnings() as warnings:
        pooling = PoolingPipeline(pipeline, "embed", check_scheduling(priority, None))
        dimensions = checked(dimensions, Dimensions | None, "dimensions")
        inputs = pooling.texts(check_texts(texts, "texts"), "texts", truncate=truncate, dimensions=dimensions)

    def finish(reply: Reply) -> Embeddings:
        return Embeddings(pooling.vectors(reply, dimensions), reply.usage, warnings)

    return PoolingCall(pooling, inputs, "texts", finish)


def rerank_call(
    pipeline: Pipeline, query: Any, documents: Any, truncate: bool, priority: Any
) -> PoolingCall[list[Ranked]]:
    pooling = PoolingPipeline(pipeline, "rerank", check_scheduling(priority, None))
    query = countable(checked(query, str, "query"), "query")
    inputs = pooling.pairs(query, check_texts(documents, "documents"), truncate=truncate)
    return PoolingCall(pooling, inputs, "documents", ranking)
