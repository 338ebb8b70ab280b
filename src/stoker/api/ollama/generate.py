"""POST /api/chat and /api/generate, which reply with lines of JSON."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from stoker.api.body import BodyDecoder
from stoker.api.dialect import GenerationRoute, StreamingHandler
from stoker.api.keep_alive import parse_keep_alive
from stoker.api.models import Models
from stoker.api.ollama.context import prompt_with_context
from stoker.api.ollama.request import (
    IGNORED,
    UNSUPPORTED,
    OllamaBody,
    OllamaChatBody,
    OllamaGenerateBody,
    model_name,
    read_chat,
    read_prompt,
    read_sampling,
    unset_fields,
)
from stoker.api.replies import (
    call_arguments,
    error_message,
    extension_fields,
    json_line,
    logprob_object,
    rename_fields,
    warnings_field,
)
from stoker.errors import StokerError
from stoker.generation.frames import Choice, Delta, Frame, Reply, ToolCall, aggregate
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.constraints import JSON_OBJECT
from stoker.generation.request.types import Chat, Constraint, Raw, Request
from stoker.request_warnings import warn
from stoker.tasks.infill import Infill

_EMPTY = Delta(index=0)


def error_body(error: StokerError, _status: int = 500) -> bytes:
    return json.dumps({"error": error_message(error)}).encode()


class OllamaHandler(StreamingHandler):
    """A request without a prompt only loads or unloads the model."""

    stream_type = "application/x-ndjson"

    def _read_common(self, body: OllamaBody, prompt: Chat | Raw | None) -> None:
        self._began = self._loaded = time.monotonic_ns()
        self._first_token: int | None = None
        self._frames: list[Frame] = []
        self.model = model_name(self.model)
        self.stream = body.get("stream", True)
        self._keep_alive = parse_keep_alive(body.get("keep_alive"))
        self._num_ctx = body.get("options", {}).get("num_ctx")
        self._unset = unset_fields(body.get("options", {}))
        sampling = read_sampling(body)
        schema = JSON_OBJECT if body.get("format") == "json" else body.get("format", "")
        constraint = None if schema == "" else Constraint("json_schema", schema, "format")
        self.request = self.scheduling.request(prompt, sampling, constraint=constraint) if prompt else None

    @abstractmethod
    def _output(self, text: str, reasoning: str, calls: Sequence[Any]) -> dict[str, Any]: ...

    def submit(self, models: Models) -> Completion | bytes:
        self._loaded = time.monotonic_ns()  # This runs again after a load.
        models.keep_alive = self._keep_alive
        if self.request:
            with rename_fields({"max_tokens": "options.num_predict"}):
                return self._generate(models, self.request)
        if self._keep_alive == 0:
            return self._line(models.unload(self.model).name, done=True, done_reason="unload", **warnings_field())
        return self._line(models.load(self.model).name, done=True, done_reason="load", **warnings_field())

    @abstractmethod
    def _generate(self, models: Models, request: Request) -> Completion: ...

    def _find(self, models: Models) -> Pipeline:
        pipeline = models.find(self.model)
        if isinstance(self._num_ctx, int) and self._num_ctx > pipeline.context:
            message = f"options.num_ctx was lowered to the server's context of {pipeline.context} tokens"
            warn("lowered_value", "options.num_ctx", message)
        return pipeline.without_defaults(self._unset) if self._unset else pipeline

    def observe(self, frame: Frame) -> None:
        if self._first_token is None and frame.choices:
            self._first_token = time.monotonic_ns()

    def reply(self, reply: Reply) -> bytes:
        choice = reply.choices[0]
        return self._line(reply.model, choice, _calls(choice), **self._ending(reply))

    def events(self, model: str, frame: Frame) -> bytes:
        self._frames.append(frame)
        lines = [self._line(model, delta) for delta in frame.choices if delta.text or delta.reasoning or delta.logprobs]
        if frame.last:
            reply = aggregate(model, self._frames)
            if calls := _calls(reply.choices[0]):  # Arguments are JSON objects, so they cannot be streamed.
                lines.append(self._line(model, calls=calls))
            lines.append(self._line(model, **self._ending(reply)))
        return b"".join(lines)

    def ping_event(self, model: str) -> bytes:
        """Sends a line with empty content, because clients would try to parse a blank line."""
        return self._line(model)

    def error_event(self, error: StokerError) -> bytes:
        return json_line(msgspec.Raw(error_body(error)))

    def _line(self, model: str, choice: Choice | Delta = _EMPTY, calls: Sequence[Any] = (), **ending: Any) -> bytes:
        line = {"model": model, "created_at": datetime.now(UTC), **self._output(choice.text, choice.reasoning, calls)}
        if choice.logprobs:
            line["logprobs"] = list(map(logprob_object, choice.logprobs))
        return json_line(line | {"done": False} | ending)

    def _ending(self, reply: Reply) -> dict[str, Any]:
        now = time.monotonic_ns()
        first_token = self._first_token or now
        return {
            "done": True,
            "done_reason": "stop" if reply.finish_reason in ("stop", "tool_calls") else "length",
            "total_duration": now - self._began,
            "load_duration": self._loaded - self._began,
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_cached_count": reply.usage.cached_tokens,
            "prompt_eval_duration": first_token - self._loaded,
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": max(now - first_token, 1),  # Clients divide by it.
            **extension_fields(reply),
        }


class ChatHandler(OllamaHandler):
    def _read(self, body: OllamaChatBody) -> None:
        self._read_common(body, read_chat(body))

    def _generate(self, models: Models, request: Request) -> Completion:
        return self._find(models).submit(request)

    def _output(self, text: str, reasoning: str, calls: Sequence[Any]) -> dict[str, Any]:
        extras = {key: value for key, value in (("thinking", reasoning), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **extras}}


class GenerateHandler(OllamaHandler):
    def _read(self, body: OllamaGenerateBody) -> None:
        self._read_common(body, read_prompt(body))
        self._prompt = body.get("prompt", "")
        self._suffix = body.get("suffix")
        self._context = body.get("context", [])
        self._truncate = body.get("truncate")
        self._prompt_ids: list[int] | None = None  # A raw prompt or a suffix gets no context back, as in Ollama.

    def _generate(self, models: Models, request: Request) -> Completion:
        if self._suffix:
            infill = Infill(self._prompt, self._suffix, constraint=request.constraint)
            return models.infill(self.model, infill, request.sampling, self.scheduling)
        pipeline = self._find(models)
        with rename_fields({"messages": "prompt"}):
            prompt = prompt_with_context(pipeline.input_processor, request, self._context, self._truncate)
            self._prompt_ids = prompt.ids if isinstance(request.prompt, Chat) else None
            return pipeline.submit(request, prompts=[prompt])

    def _ending(self, reply: Reply) -> dict[str, Any]:
        return super()._ending(reply) | ({"context": self._prompt_ids + reply.token_ids} if self._prompt_ids else {})

    def _output(self, text: str, reasoning: str, calls: Sequence[Any]) -> dict[str, Any]:
        return {"response": text, "thinking": reasoning} if reasoning else {"response": text}


def _calls(choice: Choice) -> list[dict[str, Any]]:
    """Leaves out an unfinished call, because any `arguments` object would make it look complete."""
    calls = choice.tool_calls
    if calls and calls[-1].arguments is None and choice.finish_reason in ("length", "aborted"):
        calls = calls[:-1]
    return [{"id": call.id, "function": _function(index, call)} for index, call in enumerate(calls)]


def _function(index: int, call: ToolCall) -> dict[str, Any]:
    raw = {"raw_arguments": call.raw_arguments} if call.arguments is None else {}
    return {"index": index, "name": call.name, "arguments": call_arguments(call), **raw}


_GENERATE = BodyDecoder(OllamaGenerateBody, UNSUPPORTED, IGNORED)
ROUTES = [
    GenerationRoute("/api/chat", "Chat (Ollama)", BodyDecoder(OllamaChatBody, UNSUPPORTED, IGNORED), ChatHandler),
    GenerationRoute("/api/generate", "Answer a prompt (Ollama)", _GENERATE, GenerateHandler),
]
