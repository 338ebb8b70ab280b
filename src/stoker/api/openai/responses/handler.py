"""The routes of /v1/responses."""

import itertools
import time
from functools import partial
from typing import Annotated, Any, Literal, Required, TypedDict, cast

import msgspec
from msgspec.structs import replace

from stoker.api.body import Alias, BodyDecoder, CheckedLater, GenerationBody, Whole, select
from stoker.api.dialect import GenerationRoute, JsonRoute, Route, StreamingHandler
from stoker.api.models import Models
from stoker.api.openai.responses import stored
from stoker.api.openai.responses.items import InputItem, Item, normalize_item, to_messages
from stoker.api.openai.responses.output import OutputBuilder
from stoker.api.openai.responses.tools import ResponsesTool, Toolbox, ToolChoice
from stoker.api.peer_fields import PEER_FIELDS
from stoker.api.replies import Event, extension_fields, named_event, rename_fields
from stoker.checks import checked, unsupported
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Frame, Reply, TurnId, Usage
from stoker.generation.output.completion import Completion
from stoker.generation.request.constraints import Constraints, take_constraint
from stoker.generation.request.deferred_tools import defer_tools
from stoker.generation.request.keywords import chat_request
from stoker.generation.request.types import Chat, Effort, Sampling, SchedulingOptions, Truncation
from stoker.sessions.store import SessionStore, new_id
from stoker.tasks.turns.new_turn import NewTurn

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "session": "previous_response_id",
}
_LOGPROBS = "message.output_text.logprobs"
_OVERFLOW = "context_length_exceeded"
_MAX_METADATA_BYTES = 64 << 10  # OpenAI's largest takes 37 kB in UTF-8

# `max_tool_calls` limits hosted tools, which are never called.
_IGNORED = {
    "user", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "client_metadata", "stream_options", "max_tool_calls", "storage_routing", "reasoning.summary",
    "reasoning.generate_summary",
}  # fmt: skip
_UNSUPPORTED: dict[str, Any] = {
    **PEER_FIELDS,
    "background": (False,),
    "context_management": ([],),
    **dict.fromkeys(("conversation", "prompt", "moderation", "session", "messages"), ()),
}


class TextOptions(TypedDict, total=False):
    format: dict[str, Any]


class ReasoningOptions(TypedDict, total=False):
    effort: Effort


class ResponsesBody(GenerationBody, Sampling, Constraints, total=False):
    input: Required[str | list[InputItem]]
    instructions: str
    store: bool
    previous_response_id: str
    tools: CheckedLater[list[ResponsesTool]]
    tool_choice: Literal["auto", "none", "required"] | Whole[ToolChoice]
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions
    chat_template_kwargs: dict[str, Any]
    include: list[str]
    metadata: dict[str, Any]
    truncation: Truncation
    max_output_tokens: Annotated[int, Alias("max_tokens")]


BODY = BodyDecoder(ResponsesBody, _UNSUPPORTED, _IGNORED)


class ResponseRequest:
    """`request` has only the new messages, `chain` the earlier stored responses, and `echo` the fields to return."""

    def __init__(self, body: ResponsesBody, scheduling: SchedulingOptions, store: SessionStore) -> None:
        metadata = body.get("metadata", {})
        if len(msgspec.json.encode(metadata)) > _MAX_METADATA_BYTES:
            raise RequestError(f"metadata is over {_MAX_METADATA_BYTES >> 10} KiB of JSON", param="metadata")
        self.store = body.get("store", True)
        self.instructions = body.get("instructions")
        self.previous = body.get("previous_response_id")
        self.chain = []
        if self.previous is not None:
            self.chain = stored.chain(store, self.previous, "previous_response_id", "previous_response_not_found")
        self.items = _read_items(store, cast(str | list[Item], body["input"]))

        self.toolbox = Toolbox()
        tools = self.toolbox.add(checked(body.get("tools", []), Any, "tools"), "tools")
        listed = self._add_input_tools()
        start = 0 if self.chain else _count_opening_tools(self.items)
        if not (messages := to_messages(self.items, self.toolbox, start)):
            raise RequestError("input must hold at least one message", param="input")
        tool_choice = body.get("tool_choice", "auto")

        text_format = body.get("text", {}).get("format", {"type": "text"})
        constraint = take_constraint({**body, "text.format": text_format}, {"text.format": "response_format"})
        keywords = select(
            body, [*Sampling.__annotations__, "parallel_tool_calls", "chat_template_kwargs", "truncation"]
        )
        keywords |= self.toolbox.chat_options(tool_choice) | scheduling._asdict()
        if keywords.pop("n", 1) != 1:
            raise unsupported("n")
        keywords["reasoning_effort"] = body.get("reasoning", {}).get("effort")
        if _LOGPROBS in body.get("include", ()) or body.get("top_logprobs"):
            keywords["logprobs"] = True
        with rename_fields(_FIELD_NAMES):
            request = chat_request(messages, **keywords)
        earlier = (message for turn in self.chain for message in turn.content.messages)
        chat = defer_tools(cast(Chat, request.prompt), self.toolbox.functions.keys() - listed, earlier)
        self.request = replace(request, prompt=chat, constraint=constraint)

        sampling = self.request.sampling
        self.echo = {
            "store": self.store,
            "instructions": self.instructions,
            "previous_response_id": self.previous,
            "metadata": metadata,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "text": {"format": text_format},
            "reasoning": {"effort": keywords["reasoning_effort"], "summary": None},
            "truncation": body.get("truncation", "disabled"),
            "max_output_tokens": sampling.get("max_tokens"),
            **{name: sampling.get(name) for name in ("temperature", "top_p", "top_logprobs")},
        }

    def _add_input_tools(self) -> set[str]:
        """Returns the functions for the template to list. Those that arrive during the conversation are deferred."""
        items = [*stored.items_of(self.chain), *self.items]
        opening = _count_opening_tools(items)
        for item in items[:opening]:
            self.toolbox.add(item["tools"], "input.tools")
        listed = self.toolbox.listed
        for item in items[opening:]:
            if item["type"] in ("additional_tools", "tool_search_output"):
                self.toolbox.add(item["tools"], "input.tools")
        return listed


def _count_opening_tools(items: list[Item]) -> int:
    return len(list(itertools.takewhile(lambda item: item["type"] == "additional_tools", items)))


def _read_items(store: SessionStore, given: str | list[Item]) -> list[Item]:
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    return stored.resolve_references(store, given)


class ResponsesHandler(StreamingHandler):
    def _read(self, body: ResponsesBody) -> None:
        self._parsed = ResponseRequest(body, self.scheduling, self.store)
        self._id = new_id("resp")
        self._key = self._id.removeprefix("resp_")
        self._created = int(time.time())
        self._output = OutputBuilder(self._key, self._parsed.toolbox)
        self._events: list[Event] = []
        self._started = False
        self._sequence = itertools.count()

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model)
        parsed = self._parsed
        self.model = pipeline.name
        with rename_fields(_FIELD_NAMES):
            if not parsed.store and not parsed.chain:
                chat = cast(Chat, parsed.request.prompt)
                opening = [{"role": "system", "content": parsed.instructions}] if parsed.instructions else []
                return pipeline.submit(replace(parsed.request, prompt=replace(chat, messages=opening + chat.messages)))
            turn = NewTurn(pipeline, parsed.request, parsed.chain, instructions=parsed.instructions)
            if not parsed.store:
                return pipeline.submit(turn.request, prompts=[turn.prompt])
            transform = partial(replace, session=TurnId(id=self._id, rid=self._id))
            store = partial(self._store, turn)
            return pipeline.submit(turn.request, prompts=[turn.prompt], transform=transform, on_complete=store)

    def observe(self, frame: Frame) -> None:
        self._events = self._output.feed(frame)

    def reply(self, reply: Reply) -> bytes:
        return msgspec.json.encode(self._finished(self._output, reply))

    def events(self, model: str, frame: Frame) -> bytes:
        if not frame.last:
            return self._send(*self._events)
        response = self._finished(self._output, frame)
        kind = "response.completed" if response["status"] == "completed" else "response.incomplete"
        return self._send(*self._events, {"type": kind, "response": response})

    def ping_event(self, model: str) -> bytes:
        """Codex's idle timer counts only parsed events."""
        return self._send({"type": "response.in_progress", "response": self._response("in_progress", self._output)})

    def streams_error(self, error: StokerError) -> bool:
        """Codex recognises a full context only in `response.failed`."""
        return isinstance(error, RequestError) and error.code == _OVERFLOW

    def error_event(self, error: StokerError) -> bytes:
        code = "server_error"
        if isinstance(error, RequestError):
            code = _OVERFLOW if error.code == _OVERFLOW else "invalid_prompt"  # Clients retry any other code.
        failure = {"code": code, "message": str(error).encode(errors="replace").decode()}
        response = self._response("failed", self._output, error=failure)
        return self._send({"type": "response.failed", "response": response})

    def _store(self, turn: NewTurn, frames: list[Frame]) -> None:
        """Runs on the store's thread. It rebuilds the output, because the client may not have read every frame."""
        output = OutputBuilder(self._key, self._parsed.toolbox)
        for frame in frames:
            output.feed(frame)
        items = [normalize_item(item, f"item_{self._key}_{index}") for index, item in enumerate(self._parsed.items)]
        attachment = {"response": self._finished(output, frames[-1])}
        record = stored.with_input(turn.record(self._id, frames, attachment), items)
        self.store.append_as_fork(self._parsed.previous, record, ancestors=self._parsed.chain)

    def _finished(self, output: OutputBuilder, last: Frame | Reply) -> dict[str, Any]:
        status = {"length": "incomplete", "aborted": "cancelled"}.get(output.finish_reason or "", "completed")
        notes = {"skipped_tools": self._parsed.toolbox.skipped, "unenforced_grammars": self._parsed.toolbox.unenforced}
        return self._response(
            status,
            output,
            incomplete_details={"reason": "max_output_tokens"} if status == "incomplete" else None,
            usage=_usage(last.usage),
            **extension_fields(last, **notes),
        )

    def _response(self, status: str, output: OutputBuilder, **fields: Any) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model or "",
            "status": status,
            "output": output.items,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._parsed.echo,
            **fields,
        }

    def _send(self, *events: Event) -> bytes:
        if not self._started:
            self._started = True
            empty = {**self._response("in_progress", self._output), "output": []}
            opening = [{"type": f"response.{kind}", "response": empty} for kind in ("created", "in_progress")]
            events = (*opening, *events)
        return b"".join(named_event(event | {"sequence_number": next(self._sequence)}) for event in events)


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


_PATH = "/v1/responses/{id:path}"
ROUTES: list[Route] = [
    GenerationRoute("/v1/responses", "Create a response", BODY, ResponsesHandler),
    JsonRoute("GET", f"{_PATH}/input_items", "List its input", stored.input_items, query=("limit", "order", "after")),
    JsonRoute("GET", _PATH, "Get a stored response", stored.retrieve),
    JsonRoute("DELETE", _PATH, "Delete a stored response", stored.delete),
]
