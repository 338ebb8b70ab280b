"""POST /v1/messages and /v1/messages/count_tokens"""

import json
import math
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from stoker.api.anthropic.blocks import signature
from stoker.api.anthropic.request import IGNORED, UNSUPPORTED, CountTokensBody, MessagesBody, read_request
from stoker.api.body import BodyDecoder
from stoker.api.dialect import Call, GenerationRoute, JsonRoute, Route, StreamingHandler
from stoker.api.models import Models
from stoker.api.replies import (
    INVALID_JSON,
    Event,
    call_arguments,
    data_event,
    error_message,
    extension_fields,
    named_event,
    rename_fields,
)
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Choice, Delta, Frame, Reply, Usage
from stoker.generation.output.completion import Completion

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# Claude Code times out after some minutes of nothing but pings.
_PINGS_PER_EMPTY_DELTA = 12
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# Matches a JSON string's complete characters. The group is its closing quote, or an unfinished escape sequence.
_STRING = re.compile(r""""(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+("|.*)""", re.DOTALL)


class BlockStream:
    """Turns a choice's deltas into content block events. One block is open at a time."""

    def __init__(self, hide_thinking: bool) -> None:
        self._hide_thinking = hide_thinking
        self._index = -1
        self._open = ""  # The open block's type.
        self._held = ""  # The open block's text that has not been sent.
        self._arguments: list[str] = []  # The pieces of the open call's input.
        self._sent = ""  # The tool input sent so far, with strings emptied so that long ones are not parsed again.

    def feed(self, delta: Delta) -> Iterator[Event]:
        if delta.reasoning:
            yield from self._enter("thinking", thinking="", signature="")
            if self._hide_thinking:
                self._held += delta.reasoning
            else:
                yield self._append(delta.reasoning)
        if delta.text:
            yield from self._enter("text", text="")
            yield self._append(delta.text)
        for call in delta.tool_calls:
            if call.name is not None:
                yield from self._enter("tool_use", id=call.id, name=call.name, input={})
            self._arguments.append(call.arguments)
            self._held += call.arguments
            # SDKs raise as soon as the input so far cannot become JSON, so an invalid call is cut off there.
            if self._held and _could_become_object(self._sent + self._held):
                yield self._append(self._held)
                self._sent = _STRING.sub(r'"\1', self._sent + self._held)
                self._held = ""

    def empty_delta(self) -> Iterator[Event]:
        if not self._open:
            yield from self._enter("text", text="")
        yield self._append("")

    def close(self, *, cut: bool = False) -> Iterator[Event]:
        if self._open == "tool_use" and not cut:
            arguments = "".join(self._arguments)
            if ending := _ending_if_invalid(arguments, arguments[: len(arguments) - len(self._held)]):
                yield self._append(ending)
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": signature(self._held)})
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = self._sent = self._held = ""
        self._arguments = []

    def _enter(self, kind: str, **fields: Any) -> Iterator[Event]:
        if kind != self._open or kind == "tool_use":  # Each call has its own block.
            yield from self.close()
            self._open = kind
            self._index += 1
            yield {"type": "content_block_start", "index": self._index, "content_block": {"type": kind, **fields}}

    def _append(self, text: str) -> Event:
        kind, key = _DELTAS[self._open]
        return self._delta({"type": kind, key: text})

    def _delta(self, delta: dict[str, Any]) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _could_become_object(text: str) -> bool:
    """The padding makes an unfinished number, word or escape count as invalid until more arrives."""
    try:
        msgspec.json.decode(text + " " * 12, type=dict)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error) and text.lstrip().startswith("{")
    return True


def _ending_if_invalid(arguments: str, sent: str) -> str:
    """Returns text that completes the `sent` part of invalid arguments. SDKs would otherwise close it as a valid call.

    It sets each key that was sent to null, and adds the arguments' text under a key of its own.
    """
    if not sent:
        return msgspec.json.encode({INVALID_JSON: arguments}).decode()
    unclosed = []
    for bracket in re.findall(r"[][{}]", _STRING.sub("", sent)):
        if bracket in "[{":
            unclosed.append("]" if bracket == "[" else "}")
        else:
            unclosed.pop()
    closing = "".join(reversed(unclosed))
    for filler in ("", '"', "0", ":0", '":0', '"":0') if closing else ():
        with suppress(ValueError, RecursionError):
            keys = msgspec.json.decode(sent + filler + closing, type=dict)
            members = msgspec.json.encode(dict.fromkeys(keys) | {INVALID_JSON: arguments}).decode()[1:]
            return filler + closing[:-1] + "," * bool(keys) + members
    return ""


def error_body(error: StokerError, status: int) -> bytes:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return json.dumps({"type": "error", "error": {"type": kind, "message": error_message(error)}}).encode()


def _count_tokens(call: Call) -> dict[str, int]:
    chat, _sampling, _constraint = read_request(call.body)
    return {"input_tokens": call.models.find(call.body.get("model")).input_processor.count(chat)}


class MessagesHandler(StreamingHandler):
    def _read(self, body: MessagesBody) -> None:
        self._chat, sampling, constraint = read_request(body)
        self.request = self.scheduling.request(self._chat, sampling, constraint=constraint)
        self._hide_thinking = body.get("thinking", {}).get("display") == "omitted"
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
            with rename_fields({"thinking_budget": "thinking.budget_tokens"}):
                return pipeline.submit(self.request)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            # Claude Code parses both counts from this exact wording, and then compacts its history.
            count = pipeline.input_processor.count(self._chat)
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
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call_arguments(call)})
        ending = self._ending(reply.choices[0], reply.usage)
        message = self._message(reply.model, content, reply.usage)
        return msgspec.json.encode(message | ending | extension_fields(reply))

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
            events += self._blocks.close(cut=ending["stop_reason"] not in ("tool_use", "stop_sequence"))
            totals = {"usage": _usage(frame.usage), **extension_fields(frame)}
            events += [{"type": "message_delta", "delta": ending, **totals}, {"type": "message_stop"}]
        if events:
            self._pings = 0
        return b"".join(map(named_event, events))

    def ping_event(self, model: str) -> bytes:
        self._pings += 1
        events = [{"type": "ping"}] if self._pings % _PINGS_PER_EMPTY_DELTA else self._blocks.empty_delta()
        return b"".join(map(named_event, events))

    def error_event(self, error: StokerError) -> bytes:
        body = error_body(error, 400 if isinstance(error, RequestError) else 500)
        return b"event: error\n" + data_event(msgspec.Raw(body))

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
    """The three input counts must add up to the prompt's length."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


_MESSAGES = BodyDecoder(MessagesBody, UNSUPPORTED, IGNORED)
_COUNT_TOKENS = BodyDecoder(CountTokensBody, UNSUPPORTED, IGNORED)
ROUTES: list[Route] = [
    GenerationRoute("/v1/messages", "Chat (Anthropic)", _MESSAGES, MessagesHandler),
    JsonRoute("POST", "/v1/messages/count_tokens", "Count a conversation's tokens", _count_tokens, _COUNT_TOKENS),
]
