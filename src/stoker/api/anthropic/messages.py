"""POST /v1/messages and /v1/messages/count_tokens"""

import math
import uuid
from collections.abc import Iterable
from typing import Any, cast

import msgspec

from stoker.api.anthropic.blocks import BlockStream, Event
from stoker.api.anthropic.errors import error_body
from stoker.api.anthropic.request import read_request
from stoker.api.anthropic.signatures import signature
from stoker.api.dialect import Call, Models, StreamableExchange, known_as, stoker_object, take
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Choice, Delta, Frame, Reply, Usage
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import Chat, SchedulingOptions

# Claude Code gives up after some minutes of pings alone.
_PINGS_PER_EMPTY_DELTA = 12
_encode = msgspec.json.Encoder().encode


def count_tokens(call: Call) -> dict[str, int]:
    name = take(call.fields, "model", str)
    chat = cast(Chat, read_request(call.fields, call.scheduling).prompt)
    return {"input_tokens": call.models.find(name).input_processor.count(chat)}


class MessagesExchange(StreamableExchange):
    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self.model = take(fields, "model", str)
        self.stream = bool(take(fields, "stream", bool))
        self.request = read_request(fields, scheduling)
        self._hide_thinking = fields.get("thinking.display") == "omitted"
        self._id = f"msg_{uuid.uuid4().hex}"
        self._blocks = BlockStream(self._hide_thinking)
        self._last: Delta | None = None
        self._context = math.inf
        self._started = False
        self._pings = 0

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model)
        self._context = pipeline.context
        try:
            with known_as({"thinking_budget": "thinking.budget_tokens"}):
                return pipeline.submit(self.request)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            # Claude Code reads both counts from these words, and compacts its history.
            count = pipeline.input_processor.count(cast(Chat, self.request.prompt))
            message = f"prompt is too long: {count} tokens > {min(pipeline.context, count - 1)} maximum"
            raise RequestError(message, code=error.code) from None

    def reply(self, reply: Reply) -> bytes:
        content: list[dict[str, Any]] = []
        if reply.reasoning:
            shown, hidden = ("", reply.reasoning) if self._hide_thinking else (reply.reasoning, "")
            content.append({"type": "thinking", "thinking": shown, "signature": signature(hidden)})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        for call in reply.tool_calls:
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments or {}})
        ending = self._ending(reply.choices[0], reply.usage)
        return _encode(self._message(reply.model, content, reply.usage) | ending | {"stoker": stoker_object(reply)})

    def events(self, model: str, frame: Frame) -> bytes:
        events: list[Event] = []
        if not self._started:
            self._started = True
            events.append({"type": "message_start", "message": self._message(model, [], frame.usage)})
        for delta in frame.choices:
            self._last = delta
            events += self._blocks.feed(delta)
        if frame.last:
            ending = self._ending(self._last or Delta(index=0), frame.usage)
            events += self._blocks.close()
            events += [
                {
                    "type": "message_delta",
                    "delta": ending,
                    "usage": _usage(frame.usage),
                    "stoker": stoker_object(frame),
                },
                {"type": "message_stop"},
            ]
        if events:
            self._pings = 0
        return _write(events)

    def keep_alive(self, model: str) -> bytes:
        self._pings += 1
        return _write([{"type": "ping"}] if self._pings % _PINGS_PER_EMPTY_DELTA else self._blocks.nothing())

    def error_event(self, error: StokerError) -> bytes:
        return b"event: error\ndata: %b\n\n" % error_body(error, 400 if isinstance(error, RequestError) else 500)

    def _message(self, model: str, content: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _ending(self, choice: Choice | Delta, usage: Usage) -> dict[str, Any]:
        if choice.finish_reason == "stop" and isinstance(choice.stopped_by, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stopped_by}
        reason = {"stop": "end_turn", "tool_calls": "tool_use"}.get(choice.finish_reason or "", "max_tokens")
        if choice.finish_reason == "length" and usage.prompt_tokens + usage.completion_tokens >= self._context:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, Any]:
    """Clients add the three input counts up."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _write(events: Iterable[Event]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event)) for event in events)
