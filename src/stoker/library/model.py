"""`load` and `Model`."""

import asyncio
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from stoker.checks import checked, require_known
from stoker.engine_client.supervisor import Supervisor
from stoker.generation.frames import Parsed, Reply
from stoker.generation.output.completion import Completion, with_parser
from stoker.generation.request.keywords import (
    ChatKeywords,
    InfillKeywords,
    Messages,
    RawKeywords,
    ScoreKeywords,
    chat_request,
    parser_for,
    raw_request,
    take_typed_constraint,
)
from stoker.generation.request.types import check_sampling, check_scheduling, take_scheduling
from stoker.library.mapping import ItemError, check_chat_keywords, check_chats, map_items, reply_job
from stoker.models.hub.locate import locate
from stoker.options import EngineKeywords, EngineOptions, Overflow, chat_defaults, engine_options
from stoker.protocol.request import Priority
from stoker.request_warnings import collect_warnings
from stoker.tasks.infill import Infiller, check_infill
from stoker.tasks.transcription.options import TranscriptionOptions
from stoker.tasks.window import Job, window_width
from stoker.text.fim import Mode

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from stoker.audio.decoding import AudioSource
    from stoker.generation.pipeline import Pipeline
    from stoker.library.session import Session
    from stoker.tasks.pooling import Embeddings, Ranked
    from stoker.tasks.scoring import Score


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
    def chat(self, messages: Messages, **keywords: Unpack[ChatKeywords[Parsed]]) -> Completion[Parsed]:
        """Starts the assistant's next turn. A string is one user message. No text can become a control token."""
        return with_parser(self._pipeline.submit(chat_request(messages, **keywords)), parser_for(keywords))

    def score(
        self, context: Messages, continuations: Sequence[str], **keywords: Unpack[ScoreKeywords]
    ) -> "list[Score]":
        """Returns the log-probability of each continuation. `context` is a text to continue, or messages to answer."""
        from stoker.library.scoring import score

        return score(self._pipeline, context, continuations, keywords)

    def classify(
        self, messages: Messages, labels: Iterable[str] | type[Enum], **keywords: Unpack[ScoreKeywords]
    ) -> dict[str, float]:
        """Returns the probability that the whole reply is each label. The probabilities add up to 1."""
        from stoker.library.scoring import Classifier

        return Classifier(self._pipeline, labels, keywords).job(messages).finish()

    @overload
    def map(
        self, chats: Iterable[Messages], *, labels: None = None, **keywords: Unpack[ChatKeywords[Parsed]]
    ) -> Generator[Reply[Parsed] | ItemError, None, None]: ...

    @overload
    def map(
        self, chats: Iterable[Messages], *, labels: Iterable[str] | type[Enum], **keywords: Unpack[ScoreKeywords]
    ) -> Generator[dict[str, float] | ItemError, None, None]: ...

    def map(
        self, chats: Iterable[Messages], *, labels: Iterable[str] | type[Enum] | None = None, **keywords: Any
    ) -> Generator[Any, None, None]:
        """Yields the reply to each chat, in order, or an `ItemError` in its place. The chats run in batches.

        With `labels`, it yields what `classify` returns. The iterable may be endless. Closing or dropping the generator
        stops the work.
        """
        check_chats(chats)
        if labels is not None:
            from stoker.library.scoring import Classifier

            classifier = Classifier(self._pipeline, labels, keywords)
            check_chat_keywords(classifier.submit, keywords)
            return map_items(chats, classifier.job, window_width(self._pipeline.engine, len(classifier.labels)))
        require_known(keywords, [*ChatKeywords.__annotations__, "labels"])
        check_chat_keywords(partial(self.chat, **keywords), keywords)

        def submit(messages: Messages) -> Job[Reply[Any]]:
            return reply_job(self.chat(messages, **keywords), parse=keywords.get("json_schema") is not None)

        return map_items(chats, submit, window_width(self._pipeline.engine))

    def render(self, messages: Messages, **keywords: Unpack[ChatKeywords]) -> str:
        """Returns the prompt that `chat` would prefill for the same arguments."""
        return self._pipeline.input_processor.render_request(chat_request(messages, **keywords))

    @collect_warnings()
    def complete(
        self,
        prompt: str | Sequence[int] | Sequence[str | Sequence[int]] | None = None,
        *,
        echo: bool = False,
        input_embeds: "ArrayLike | None" = None,
        **keywords: Unpack[RawKeywords[Parsed]],
    ) -> Completion[Parsed]:
        """Continues a text, a list of token ids, or each of several. With `echo`, the reply starts with the prompt.

        `input_embeds`, a row for each position, replaces the prompt.
        """
        request = raw_request(prompt, echo, input_embeds, **keywords)
        return with_parser(self._pipeline.submit(request), parser_for(keywords))

    @collect_warnings()
    def infill(
        self, prefix: str, suffix: str, *, fim_mode: Mode | None = None, **keywords: Unpack[InfillKeywords[Parsed]]
    ) -> Completion[Parsed]:
        """Generates the text between `prefix` and `suffix`. Nothing in them can become a control token."""
        require_known(keywords, [*InfillKeywords.__annotations__, "fim_mode"])
        fields = dict(keywords)
        scheduling = take_scheduling(fields)
        infill = check_infill(prefix, suffix, fim_mode, take_typed_constraint(fields))
        return with_parser(self._infiller.submit(infill, check_sampling(fields), scheduling), parser_for(keywords))

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        priority: Priority | None = None,
    ) -> "Embeddings":
        """Returns a vector for each text. A text that is too long raises RequestError, unless `truncate` is set."""
        from stoker.library.pooling import embed_call

        return embed_call(self._pipeline, texts, dimensions, truncate, priority).run()

    async def aembed(
        self,
        texts: str | Sequence[str],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        priority: Priority | None = None,
    ) -> "Embeddings":
        """Like `embed`, without blocking the event loop. Cancelling it stops the work."""
        from stoker.library.pooling import embed_call

        call = await asyncio.to_thread(embed_call, self._pipeline, texts, dimensions, truncate, priority)
        return await call.run_async()

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False, priority: Priority | None = None
    ) -> "list[Ranked]":
        """Returns each document's position and score, most relevant first."""
        from stoker.library.pooling import rerank_call

        return rerank_call(self._pipeline, query, documents, truncate, priority).run()

    async def arerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False, priority: Priority | None = None
    ) -> "list[Ranked]":
        """Like `rerank`, without blocking the event loop. Cancelling it stops the work."""
        from stoker.library.pooling import rerank_call

        call = await asyncio.to_thread(rerank_call, self._pipeline, query, documents, truncate, priority)
        return await call.run_async()

    @collect_warnings()
    def transcribe(
        self,
        audio: "AudioSource | NDArray[np.floating[Any]]",
        *,
        priority: Priority | None = None,
        cache_salt: str | None = None,
        **options: Unpack[TranscriptionOptions],
    ) -> Completion:
        """Starts to turn speech into text. `audio` is a path, a file's bytes, a binary file, or 16 kHz mono samples."""
        from stoker.tasks.transcription.task import submit_transcription

        require_known(options, [*TranscriptionOptions.__annotations__, "priority", "cache_salt"])
        return submit_transcription(self._pipeline, audio, options, check_scheduling(priority, cache_salt))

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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {'closed' if self._pipeline.engine.closed else f'context {self.context}'}>"


def load(
    model: str | os.PathLike[str],
    *,
    chat_template: str | os.PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    overflow: Overflow | None = None,
    **options: Unpack[EngineKeywords],
) -> Model:
    """Takes the model's name and the options as `stoker serve` does: a path, a Hugging Face id, or Ollama's name."""
    require_known(options, [*EngineOptions.__struct_fields__, "chat_template", "chat_template_kwargs", "overflow"])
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
