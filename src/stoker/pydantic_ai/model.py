"""Turns Stoker's frames and errors into pydantic-ai's events and exceptions."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec
from pydantic_ai import RunContext, exceptions, models
from pydantic_ai.messages import FinishReason, ModelMessage, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from stoker.errors import EngineError, RequestError
from stoker.generation.frames import Delta, Frame
from stoker.generation.output.completion import Completion
from stoker.library.model import Model
from stoker.pydantic_ai.requests import chat_keywords, chat_messages

_PROVIDER = "stoker"
_FINISH_REASONS: dict[str, FinishReason] = {"stop": "stop", "length": "length", "tool_calls": "tool_call"}
_ERRORS = {
    "context_length_exceeded": exceptions.ModelContextWindowExceededError,
    "engine_unavailable": exceptions.ModelUnavailableError,
    "overloaded": exceptions.ModelOverloadedError,
}
_PROFILE = ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    supports_inline_system_prompts=True,
    supports_thinking=True,
    # A grammar alone does not tell the model what the fields mean.
    native_output_requires_schema_in_instructions=True,
)


class StokerModel(models.Model[Any]):
    """`model` is the result of `stoker.load`. The caller must close it."""

    def __init__(self, model: Model, *, settings: ModelSettings | None = None) -> None:
        super().__init__(settings=settings, profile=_PROFILE | ModelProfile(context_window=model.context))
        self._model = model

    @property
    def model_name(self) -> str:
        return self._model.name

    @property
    def system(self) -> str:
        return _PROVIDER

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: models.ModelRequestParameters,
    ) -> ModelResponse:
        async with self.request_stream(messages, model_settings, model_request_parameters) as response:
            async for _ in response:
                pass
            return response.get()

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: models.ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[models.StreamedResponse]:
        models.check_allow_model_requests()
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        instructions = [part.content for part in self._get_instruction_parts(messages, parameters) or ()]
        turns = chat_messages(messages, instructions)
        keywords = chat_keywords(settings or {}, parameters)
        with _map_errors(self.model_name):
            completion = await asyncio.to_thread(lambda: self._model.chat(turns, **keywords))
        with completion:
            yield _Response(parameters, completion)


@dataclass
class _Response(models.StreamedResponse):
    _completion: Completion
    _created: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        with _map_errors(self.model_name):
            async for frame in self._completion.frames():
                self._usage = _usage(frame)
                if frame.warnings:
                    self.provider_details = {"warnings": msgspec.to_builtins(frame.warnings)}
                for delta in frame.choices:
                    self.finish_reason = _FINISH_REASONS.get(delta.finish_reason or "")
                    for event in self._events(delta):
                        yield event

    def _events(self, delta: Delta) -> Iterator[ModelResponseStreamEvent]:
        if delta.reasoning:
            yield from self._parts_manager.handle_thinking_delta(vendor_part_id=None, content=delta.reasoning)
        if delta.text:
            yield from self._parts_manager.handle_text_delta(vendor_part_id=None, content=delta.text)
        for call in delta.tool_calls:
            yield from self._parts_manager.handle_tool_call_delta_events(
                vendor_part_id=call.index, tool_name=call.name, args=call.arguments, tool_call_id=call.id
            )

    async def close_stream(self) -> None:
        self._completion.cancel()

    @property
    def model_name(self) -> str:
        return self._completion.model

    @property
    def provider_name(self) -> str:
        return _PROVIDER

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._created


@contextmanager
def _map_errors(model_name: str) -> Iterator[None]:
    """Raises the exceptions on which pydantic-ai's fallbacks, retries and compaction act."""
    try:
        yield
    except (RequestError, EngineError) as error:
        other = exceptions.ModelRequestRejectedError if isinstance(error, RequestError) else exceptions.ModelServerError
        raise _ERRORS.get(error.code, other)(model_name, str(error), provider_error_code=error.code) from error


def _usage(frame: Frame) -> RequestUsage:
    usage = frame.usage
    counts = ("drafted", "accepted", "rounds") if frame.speculation else ()
    return RequestUsage(
        input_tokens=usage.prompt_tokens,
        cache_read_tokens=usage.cached_tokens,
        output_tokens=usage.completion_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
        details={f"speculation_{name}": getattr(frame.speculation, name) for name in counts},
    )
