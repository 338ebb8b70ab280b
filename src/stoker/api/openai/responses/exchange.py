"""POST /v1/responses"""

import time
from functools import partial
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from stoker.api.dialect import Models, StreamableExchange, known_as, stoker_object, take
from stoker.api.openai.responses.items import listed
from stoker.api.openai.responses.output import Event, Output
from stoker.api.openai.responses.request import NAMES, ResponseRequest
from stoker.api.openai.responses.stored import with_items
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Frame, Reply, TurnId, Usage
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import Chat, SchedulingOptions
from stoker.sessions.store import new_id
from stoker.tasks.turns.new_turn import NewTurn
from stoker.tasks.turns.store import open_store

_OVERFLOW = "context_length_exceeded"


class ResponseExchange(StreamableExchange):
    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self.model = take(fields, "model", str)
        self.stream = bool(take(fields, "stream", bool))
        self._asked = ResponseRequest(fields, scheduling)
        self._id = new_id("resp")
        self._key = self._id.removeprefix("resp_")
        self._created = int(time.time())
        self._served_by = self.model or ""
        self._output = Output(self._key, self._asked.toolbox)
        self._news: list[Event] = []
        self._sent = 0

    def submit(self, models: Models) -> Completion:
        pipeline, asked = models.find(self.model), self._asked
        self._served_by = pipeline.name
        with known_as(NAMES):
            if not asked.store and not asked.path:
                chat = cast(Chat, asked.request.prompt)
                opening = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
                return pipeline.submit(replace(asked.request, prompt=replace(chat, messages=opening + chat.messages)))
            turn = NewTurn(pipeline, asked.request, asked.path, instructions=asked.instructions)
            if not asked.store:
                return pipeline.submit(turn.request, prompts=[turn.prompt])
            transform = partial(replace, session=TurnId(id=self._id, rid=self._id))
            return pipeline.submit(
                turn.request, prompts=[turn.prompt], transform=transform, on_complete=partial(self._keep, turn)
            )

    def observe(self, frame: Frame) -> None:
        self._news = self._output.feed(frame)

    def reply(self, reply: Reply) -> bytes:
        return msgspec.json.encode(self._finished(self._output, reply))

    def events(self, model: str, frame: Frame) -> bytes:
        if not frame.last:
            return self._send(*self._news)
        response = self._finished(self._output, frame)
        kind = "response.completed" if response["status"] == "completed" else "response.incomplete"
        return self._send(*self._news, {"type": kind, "response": response})

    def keep_alive(self, model: str) -> bytes:
        """Codex's idle timer counts only parsed events."""
        return self._send({"type": "response.in_progress", "response": self._response("in_progress", self._output)})

    def streams_refusal(self, error: StokerError) -> bool:
        """Codex recognises a full context only in `response.failed`."""
        return isinstance(error, RequestError) and error.code == _OVERFLOW

    def error_event(self, error: StokerError) -> bytes:
        code = "server_error"
        if isinstance(error, RequestError):
            code = _OVERFLOW if error.code == _OVERFLOW else "invalid_prompt"  # any other code would be retried
        failure = {"code": code, "message": str(error).encode(errors="replace").decode()}
        return self._send(
            {"type": "response.failed", "response": self._response("failed", self._output, error=failure)}
        )

    def _keep(self, turn: NewTurn, frames: list[Frame]) -> None:
        """On the storing thread, while the client may still be reading earlier frames."""
        output = Output(self._key, self._asked.toolbox)
        for frame in frames:
            output.feed(frame)
        items = [listed(item, f"item_{self._key}_{index}") for index, item in enumerate(self._asked.items)]
        attachment = {"response": self._finished(output, frames[-1])}
        store, record = open_store(), with_items(turn.record(self._id, frames, attachment), items)
        with store.appending([*self._asked.path, record]):
            store.append_as_fork(self._asked.previous, record)

    def _finished(self, output: Output, last: Frame | Reply) -> dict[str, Any]:
        status = {"length": "incomplete", "aborted": "cancelled"}.get(output.finish_reason or "", "completed")
        notes = {"skipped_tools": self._asked.toolbox.skipped, "unenforced_grammars": self._asked.toolbox.unenforced}
        return self._response(
            status,
            output,
            incomplete_details={"reason": "max_output_tokens"} if status == "incomplete" else None,
            usage=_usage(last.usage),
            stoker=stoker_object(last) | {name: value for name, value in notes.items() if value},
        )

    def _response(self, status: str, output: Output, **fields: Any) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._served_by,
            "status": status,
            "output": output.items,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._asked.echo,
            **fields,
        }

    def _send(self, *events: Event) -> bytes:
        if not self._sent:
            empty = {**self._response("in_progress", self._output), "output": []}
            events = (
                *({"type": f"response.{kind}", "response": empty} for kind in ("created", "in_progress")),
                *events,
            )
        lines = [
            b"event: %b\ndata: %b\n\n"
            % (event["type"].encode(), msgspec.json.encode(event | {"sequence_number": number}))
            for number, event in enumerate(events, self._sent)
        ]
        self._sent += len(lines)
        return b"".join(lines)


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
