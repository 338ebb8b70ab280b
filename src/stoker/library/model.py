"""`load` and `Model`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from stoker.checks import checked, countable
from stoker.engine_client.supervisor import Supervisor
from stoker.generation.output.completion import Completion
from stoker.generation.request.constraints import take_constraint
from stoker.generation.request.keywords import ChatKeywords, InfillKeywords, RawKeywords, chat_request, raw_request
from stoker.generation.request.types import check_sampling, check_scheduling, take_scheduling
from stoker.models.hub.locate import locate
from stoker.options import Overflow, chat_defaults, engine_options
from stoker.protocol.request import Priority
from stoker.request_warnings import collect_warnings, collected_warnings
from stoker.tasks.infill import Infiller, check_infill
from stoker.text.fim import Mode

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from stoker.generation.pipeline import Pipeline
    from stoker.library.session import Session
    from stoker.tasks.pooling import Embeddings, Ranked


class Model:
    """A loaded model with its own engine process. Threads and tasks may share it; their requests are batched."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline
        self._infiller = Infiller(pipeline)

    @property
    def name(self) -> str:
        return self._pipeline.name

    @property
    def context(self) -> int:
        """The context length, which a prompt and its reply share."""
        return self._pipeline.context

    @collect_warnings()
    def chat(self, messages: Sequence[Mapping[str, Any]], **keywords: Unpack[ChatKeywords]) -> Completion:
        """Starts the assistant's next turn. Nothing in the messages can become a control token."""
        return self._pipeline.submit(chat_request(messages, **keywords))

    @collect_warnings()
    def complete(
        self,
        prompt: str | Sequence[int] | Sequence[str | Sequence[int]] | None = None,
        *,
        echo: bool = False,
        input_embeds: "ArrayLike | None" = None,
        **keywords: Unpack[RawKeywords],
    ) -> Completion:
        """Continues a text, a list of token ids, or each of several. With `echo`, the reply starts with the prompt.

        `input_embeds`, a row for each position, replaces the prompt.
        """
        return self._pipeline.submit(raw_request(prompt, echo, input_embeds, **keywords))

    @collect_warnings()
    def infill(
        self, prefix: str, suffix: str, *, fim_mode: Mode | None = None, **keywords: Unpack[InfillKeywords]
    ) -> Completion:
        """Generates the text between `prefix` and `suffix`. Nothing in them can become a control token."""
        fields = dict(keywords)
        scheduling = take_scheduling(fields)
        infill = check_infill(prefix, suffix, fim_mode, take_constraint(fields))
        return self._infiller.submit(infill, check_sampling(fields), scheduling)

    @collect_warnings()
    def embed(
        self,
        texts: str | Sequence[str],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        priority: Priority | None = None,
    ) -> "Embeddings":
        """Returns a vector for each text. A text that is too long raises RequestError, unless `truncate` is set."""
        from stoker.tasks.pooling import Dimensions, Embeddings, PoolingPipeline, check_texts

        pooling = PoolingPipeline(self._pipeline, "embed", check_scheduling(priority, None))
        dimensions = checked(dimensions, Dimensions | None, "dimensions")
        inputs = pooling.texts(check_texts(texts, "texts"), "texts", truncate=truncate, dimensions=dimensions)
        reply = pooling.run(inputs, "texts")
        return Embeddings(pooling.vectors(reply, dimensions), reply.usage, collected_warnings())

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False, priority: Priority | None = None
    ) -> "list[Ranked]":
        """Returns each document's position and score, most relevant first."""
        from stoker.tasks.pooling import PoolingPipeline, check_texts, ranking

        pooling = PoolingPipeline(self._pipeline, "rerank", check_scheduling(priority, None))
        query = countable(checked(query, str, "query"), "query")
        inputs = pooling.pairs(query, check_texts(documents, "documents"), truncate=truncate)
        return ranking(pooling.run(inputs, "documents"))

    def session(self, id: str | None = None) -> "Session":
        """Starts a stored conversation, or opens the one with this id."""
        from stoker.library.session import Session

        return Session(self._pipeline, id)

    def tokenize(self, text: str, *, add_bos: bool = False) -> list[int]:
        """Encodes a text, parsing control tokens. With `add_bos`, the ids are those that `complete(text)` uses."""
        tokenizer = self._pipeline.input_processor.tokenizer
        ids = tokenizer.encode(checked(text, str, "text"))
        return tokenizer.with_bos(ids) if add_bos else ids

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """Decodes token ids, including control tokens."""
        ids = checked(list(token_ids), list[int], "token_ids")
        self._pipeline.input_processor.check_ids(ids, "token_ids")
        return self._pipeline.input_processor.tokenizer.decode(ids)

    def close(self) -> None:
        """Stops the engine. Completions that are still running fail with EngineError."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    model: str | os.PathLike[str],
    *,
    chat_template: str | os.PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    overflow: Overflow | None = None,
    **options: Any,
) -> Model:
    """Takes the model's name and the options as `stoker serve` does: a path, a Hugging Face id, or Ollama's name."""
    checked_options = engine_options(**options)
    defaults = chat_defaults(chat_template_kwargs=chat_template_kwargs, overflow=overflow)
    engine = Supervisor(locate(model, checked_options), checked_options)
    try:
        # This slow import overlaps with the engine's start.
        from stoker.generation.pipeline import Pipeline

        return Model(Pipeline(engine, None if chat_template is None else Path(chat_template), defaults=defaults))
    except BaseException:
        engine.close()
        raise
