"""Embedding and reranking. Each input's vector comes back as one choice of an ordinary reply."""

import asyncio
import time
import uuid
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from stoker.checks import MAX_PROMPT_TOKENS, checked, countable, require_at_most
from stoker.errors import RequestError
from stoker.generation.frames import Delta, Reply, Usage
from stoker.generation.output.completion import Completion
from stoker.generation.output.generation import Generation
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import SchedulingOptions, resolve_priority
from stoker.portable_math import exp, sum_rows
from stoker.protocol.output import EngineOutput
from stoker.protocol.request import EngineRequest, GenerationRequest, LogprobParams, PoolingRequest
from stoker.request_warnings import RequestWarning, warn
from stoker.tasks.pooling_prompt import PoolingPrompt

MAX_INPUTS = 2048  # per submission to the engine, and so per HTTP request
_TOKENIZER_BATCH = 64
_MIN_TOKENIZED = 1 << 12
_JOINED_TOKENS = 16  # more than a prompt saves by being tokenized whole
Dimensions = Annotated[int, Meta(ge=1)]


class Embeddings(Struct, frozen=True, eq=False):
    vectors: NDArray[np.float32]  # a row for each text
    usage: Usage
    warnings: list[RequestWarning] = []

    def __repr__(self) -> str:
        warnings = f", warnings={[warning.code for warning in self.warnings]}" if self.warnings else ""
        return f"Embeddings(shape={self.vectors.shape}, prompt_tokens={self.usage.prompt_tokens}{warnings})"


class Ranked(NamedTuple):
    position: int  # among the documents as they were given
    score: float  # from 0 to 1


class _Input(NamedTuple):
    ids: Sequence[int]
    second_segment: int = 0


def check_texts(value: Any, name: str) -> list[str]:
    texts = checked(value, str | list[str], name)
    return [countable(text, name) for text in ([texts] if isinstance(texts, str) else texts)]


class _VectorProcessor:
    stopped = False
    token_count = reasoning_count = 0
    warnings = ()

    def __init__(self, index: int) -> None:
        self._index = index

    def feed(self, output: EngineOutput) -> list[Delta]:
        vector = output.vector
        if output.token_ids_logprobs is not None:
            vector = output.token_ids_logprobs[0, :1] - output.token_ids_logprobs[0, 1:]
        if vector is None:
            return [Delta(index=self._index, finish_reason="aborted")] if output.finish_reason else []
        return [Delta(index=self._index, finish_reason="stop", vector=vector.tobytes())]


class PoolingPipeline:
    """Raises RequestError if the model cannot do `task`. Each method's `name` is the field to name in errors."""

    def __init__(self, pipeline: Pipeline, task: str, scheduling: SchedulingOptions) -> None:
        pipeline.check_task(task)
        assert pipeline.pooling
        self._pipeline = pipeline
        self.pooling = pipeline.pooling
        self._priority = resolve_priority(scheduling.priority)
        self._cache_salt = scheduling.cache_salt
        self._tokenizer = pipeline.input_processor.tokenizer
        self._context = pipeline.context - bool(self.pooling.answers)  # An answer takes a token.
        self._max_tokenized = max(2 * self._context, _MIN_TOKENIZED)  # The rest of a text is not tokenized.

    def texts(self, texts: list[str], name: str, *, truncate: bool, dimensions: int | None = None) -> list[_Input]:
        if (dimensions or 0) > self.pooling.dimensions:
            raise RequestError(f"dimensions must be at most {self.pooling.dimensions}", param="dimensions")
        if self.pooling.template:
            return self._prompts(None, texts, name, truncate)
        (before, after), _ = self._tokenizer.special_ids_around(1)
        inputs = []
        for index, ids in enumerate(self._encode(texts, name)):
            room = self._room(len(ids), len(before + after), f"{name}[{index}]", name, truncate)
            inputs.append(_Input(array("i", [*before, *ids[:room], *after])))
        return inputs

    def pairs(self, query: str, documents: list[str], *, truncate: bool) -> list[_Input]:
        if self.pooling.template:
            return self._prompts(query, documents, "documents", truncate)
        (before, between, after), segment_offset = self._tokenizer.special_ids_around(2)
        (query_ids,) = self._encode([query], "query")
        inputs = []
        for index, ids in enumerate(self._encode(documents, "documents", prompted=False)):
            first, second = self._fit_pair(query_ids, ids, len(before + between + after), index, truncate)
            whole = array("i", [*before, *first, *between, *second, *after])
            second_segment = 0 if segment_offset is None else len(before + first) + segment_offset
            if second_segment >= len(whole):
                raise RequestError(f"documents[{index}] is empty, and this model adds no end token", param="documents")
            inputs.append(_Input(whole, second_segment))
        return inputs

    def submit(self, inputs: Sequence[_Input], name: str) -> Completion:
        """Starts to pool the inputs, of which there must be at least one."""
        require_at_most(sum(len(ids) for ids, _ in inputs), MAX_PROMPT_TOKENS, name, "tokens in all")
        requests = self._requests(inputs)
        processors = {request.rid: _VectorProcessor(index) for index, request in enumerate(requests)}
        lengths = {request.rid: len(request.prompt_ids) for request in requests}
        generation = Generation(processors, lengths, {"prompt_ids": name}, self._pipeline.engine.abort)
        return self._pipeline.start(requests, generation)

    def run(self, inputs: Sequence[_Input], name: str) -> Reply:
        """Pools any number of inputs, as many at a time as `submit` takes, and waits for them."""
        return self._joined([self.submit(part, name).result() for part in _parts(inputs)])

    async def run_async(self, inputs: Sequence[_Input], name: str) -> Reply:
        """Like `run`. Cancelling it stops the work."""
        return self._joined([await (await asyncio.to_thread(self.submit, part, name)) for part in _parts(inputs)])

    def _joined(self, replies: list[Reply]) -> Reply:
        choices = [choice for reply in replies for choice in reply.choices]
        tokens = sum(reply.usage.prompt_tokens for reply in replies)
        usage = Usage(prompt_tokens=tokens, cached_tokens=0, completion_tokens=0)
        return Reply(model=self._pipeline.name, choices=choices, usage=usage)

    def vectors(self, reply: Reply, dimensions: int | None = None, *, unit: bool = False) -> NDArray[np.float32]:
        """With `unit`, normalizes the vectors even if the checkpoint does not."""
        rows = _rows(reply, self.pooling.dimensions)
        cut = rows[:, :dimensions]
        if (self.pooling.normalize and cut.shape != rows.shape) or (unit and not self.pooling.normalize):
            lengths = np.sqrt(sum_rows(np.square(cut.T, dtype=np.float64)))[:, None]
            cut = (cut / np.maximum(lengths, 1e-12)).astype(np.float32)
        return np.array(cut, np.float32)

    def _requests(self, inputs: Sequence[_Input]) -> Sequence[EngineRequest]:
        shared: dict[str, Any] = {"priority": self._priority, "created_time": time.time()}
        if not self.pooling.answers:  # Pooling caches nothing, so it needs no salt.
            pool = partial(PoolingRequest, **shared)
            return [pool(rid=uuid.uuid4().hex, prompt_ids=list(ids), second_segment=second) for ids, second in inputs]
        logprobs = LogprobParams(token_ids=[self._tokenizer.encode(answer)[-1] for answer in self.pooling.answers])
        ask = partial(
            GenerationRequest,
            **shared,
            cache_salt=self._cache_salt,
            adapter=self._pipeline.adapter,
            seed=0,
            max_tokens=1,
            logprobs=logprobs,
        )
        return [ask(rid=uuid.uuid4().hex, prompt_ids=list(ids)) for ids, _ in inputs]

    def _prompts(self, query: str | None, texts: list[str], name: str, truncate: bool) -> list[_Input]:
        """Tokens may span the joins, so a prompt is tokenized whole, unless its texts must be truncated."""
        prompt = PoolingPrompt(self.pooling, self._tokenizer)
        encode = partial(self._tokenizer.encode_up_to, limit=self._max_tokenized, marked=True)
        parts = [encode(part, name="template") for part in prompt.parts]
        special = sum(map(len, parts))
        queries = [] if query is None else [query]
        query_ids = [] if query is None else encode(prompt.spaces[0] + query, name="query")
        inputs = []
        for index, text in enumerate(texts):
            ids = encode(prompt.spaces[-1] + text, name=name)
            may_fit = special + len(query_ids) + len(ids) <= self._context + _JOINED_TOKENS
            whole = encode(prompt.fill(*queries, text), name=name) if may_fit else []
            if not 0 < len(whole) <= self._context:
                if queries:
                    first, second = self._fit_pair(query_ids, ids, special, index, truncate)
                    whole = [*parts[0], *first, *parts[1], *second, *parts[2]]
                else:
                    room = self._room(len(ids), special, f"{name}[{index}]", name, truncate)
                    whole = [*parts[0], *ids[:room], *parts[1]]
            inputs.append(_Input(array("i", whole)))
        return inputs

    def _fit_pair(
        self, query: list[int], document: list[int], special: int, index: int, truncate: bool
    ) -> tuple[list[int], list[int]]:
        """Truncates the longer text first."""
        what = f"the query with documents[{index}]"
        room = self._room(len(query) + len(document), special, what, "documents", truncate)
        first = query[: max(room - len(document), room // 2)]
        return first, document[: room - len(first)]

    def _encode(self, texts: list[str], name: str, *, prompted: bool = True) -> Iterator[list[int]]:
        prompt = self.pooling.prompt if prompted else ""
        for start in range(0, len(texts), _TOKENIZER_BATCH):
            batch = [prompt + text for text in texts[start : start + _TOKENIZER_BATCH]]
            batch = [text.lower() for text in batch] if self.pooling.lower_case else batch
            yield from self._tokenizer.encode_batch(batch, self._max_tokenized, name)

    def _room(self, length: int, special: int, what: str, name: str, truncate: bool) -> int:
        """Returns how many text tokens fit beside the special tokens."""
        if not length + special:
            raise RequestError(f"Invalid {what}: it is empty, and this model adds no token of its own", param=name)
        if length + special > self._context and truncate:
            warn("truncated_input", name, f"{what} was truncated to the model's {self._context} tokens")
        elif length + special > self._context:
            count = length + special if length <= self._max_tokenized else f"more than {self._max_tokenized}"
            message = (
                f"This model's maximum context length is {self._context} tokens. However, {what} has "
                f"{count} tokens. Shorten it, or set truncate to true."
            )
            raise RequestError(message, param=name, code="context_length_exceeded")
        return max(0, self._context - special)


def _parts(inputs: Sequence[_Input]) -> Iterator[Sequence[_Input]]:
    count = min(MAX_INPUTS, MAX_PROMPT_TOKENS // max((len(ids) for ids, _ in inputs), default=1))
    return (inputs[start : start + count] for start in range(0, len(inputs), count))


def ranking(reply: Reply, top_n: int | None = None) -> list[Ranked]:
    """Sorts by descending score. Ties keep their order."""
    logits = _rows(reply, 1)[:, 0]
    best = np.argsort(-logits, kind="stable")[:top_n].tolist()
    return [Ranked(position, 1 / (1 + exp(-float(logits[position])))) for position in best]


def _rows(reply: Reply, width: int) -> NDArray[np.float32]:
    return np.frombuffer(b"".join(choice.vector for choice in reply.choices), "<f4").reshape(-1, width)
