"""What chat and generate have in common: lines of JSON, of which the last has the counts."""

import json
import time
from abc import abstractmethod
from datetime import UTC, datetime
from typing import Any

import msgspec

from stoker.api.dialect import Models, StreamableExchange, named_message, stoker_object, take
from stoker.api.keep_alive import parse_keep_alive
from stoker.api.logprobs import logprob_object
from stoker.api.ollama.options import dismiss_options, take_format, take_sampling
from stoker.errors import StokerError
from stoker.generation.frames import Choice, Frame, Logprob, Reply, ToolCall, aggregate
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import Chat, Raw, SchedulingOptions

_encode = msgspec.json.Encoder().encode


def error_body(error: StokerError, _status: int = 500) -> bytes:
    return json.dumps({"error": named_message(error)}).encode()


def take_model(fields: dict[str, Any], key: str = "model") -> str | None:
    """Clients add Ollama's default tag to a name that has none."""
    name: str | None = take(fields, key, str)
    return name and name.removesuffix(":latest")


class OllamaExchange(StreamableExchange):
    stream_type = "application/x-ndjson"

    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self._scheduling = scheduling
        self._began = self._loaded = time.monotonic_ns()
        self._first_token: int | None = None
        self._frames: list[Frame] = []
        self.model = take_model(fields)
        self.stream = take(fields, "stream", bool) is not False
        self._keep_alive = parse_keep_alive(fields.pop("keep_alive", None))
        prompt, sampling, constraint = self._take_prompt(fields), take_sampling(fields), take_format(fields)
        self.request = None if prompt is None else scheduling.request(prompt, sampling, constraint=constraint)
        dismiss_options(fields)

    @abstractmethod
    def _take_prompt(self, fields: dict[str, Any]) -> Chat | Raw | None:
        """Remove this route's own fields. Without a prompt, the request only asks to load or unload the model."""

    @abstractmethod
    def _output(self, text: str, reasoning: str, calls: list[dict[str, Any]]) -> dict[str, Any]: ...

    def at_once(self, models: Models) -> bytes | None:
        self._loaded = time.monotonic_ns()  # a load makes this run again
        models.keep_alive(self._keep_alive)
        if self.request is not None:
            return None
        if self._keep_alive == 0:
            return self._line(models.unload(self.model).name, done=True, done_reason="unload")
        return self._line(models.find(self.model).name, done=True, done_reason="load")

    def submit(self, models: Models) -> Completion:
        assert self.request is not None
        return models.find(self.model).submit(self.request)

    def observe(self, frame: Frame) -> None:
        if self._first_token is None and frame.choices:
            self._first_token = time.monotonic_ns()

    def reply(self, reply: Reply) -> bytes:
        choice = reply.choices[0]
        return self._line(
            reply.model, choice.text, choice.reasoning, _calls(choice), choice.logprobs, **self._ending(reply)
        )

    def events(self, model: str, frame: Frame) -> bytes:
        self._frames.append(frame)
        lines = [
            self._line(model, delta.text, delta.reasoning, logprobs=delta.logprobs)
            for delta in frame.choices
            if delta.text or delta.reasoning or delta.logprobs
        ]
        if frame.last:
            reply = aggregate(model, self._frames)
            if calls := _calls(reply.choices[0]):  # their arguments are objects, so they can only go out whole
                lines.append(self._line(model, calls=calls))
            lines.append(self._line(model, **self._ending(reply)))
        return b"".join(lines)

    def keep_alive(self, model: str) -> bytes:
        """Clients parse every line, also a blank one."""
        return self._line(model)

    def error_event(self, error: StokerError) -> bytes:
        return error_body(error) + b"\n"

    def _line(
        self,
        model: str,
        text: str = "",
        reasoning: str = "",
        calls: list[dict[str, Any]] | None = None,
        logprobs: list[Logprob] | None = None,
        **ending: Any,
    ) -> bytes:
        line = {"model": model, "created_at": datetime.now(UTC), **self._output(text, reasoning, calls or [])}
        if logprobs:
            line["logprobs"] = list(map(logprob_object, logprobs))
        return _encode(line | {"done": False} | ending) + b"\n"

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
            "eval_duration": max(now - first_token, 1),  # clients divide by it
            "stoker": stoker_object(reply),
        }


def _calls(choice: Choice) -> list[dict[str, Any]]:
    """A call that was cut is left out: any object would make it look whole."""
    calls = choice.tool_calls
    if calls and calls[-1].arguments is None and choice.finish_reason in ("length", "aborted"):
        calls = calls[:-1]
    return [{"id": call.id, "function": {"index": index, **_function(call)}} for index, call in enumerate(calls)]


def _function(call: ToolCall) -> dict[str, Any]:
    if call.arguments is None:
        return {"name": call.name, "arguments": {}, "raw_arguments": call.raw_arguments}
    return {"name": call.name, "arguments": call.arguments}
