"""Turns frames into output items and their stream events. One item is open at a time."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from stoker.api.openai.responses.items import Item
from stoker.api.openai.responses.tools import CUSTOM_ARGUMENT, Toolbox
from stoker.api.replies import Event, logprob_object
from stoker.checks import replace_surrogates
from stoker.generation.frames import Delta, FinishReason, Frame, ToolCallDelta

# Maps an item type to its id prefix, the prefix of its text events, and the key that holds its complete text.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", None, "arguments"),
}
_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
# Matches only complete characters. The first half of a surrogate pair is held back until more arrives.
_CHARACTERS = re.compile(
    r"""(?: [^"\\]
          | \\[^u]
          | \\u(?![dD][89abAB]).{4}
          | \\u[dD][89abAB].{2} (?: \\u[dD][c-fC-F].{2} | (?= [^\\] | \\[^u] | \\u[^dD] | \\u[dD][^c-fC-F] ) )
        )*+""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r'(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))+')


class CustomInput:
    """Extracts a custom tool's raw input from the JSON arguments that the model streams."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = False
        self.arguments: list[str] = []

    @property
    def is_unclosed(self) -> bool:
        """The parser leaves the last brace out of a call that is broken."""
        return self._opened and not self._unread.rstrip().endswith("}")

    def feed(self, arguments: str) -> str:
        self.arguments.append(arguments)
        self._unread += arguments
        if not self._opened:
            if (opening := _OPENING.match(self._unread)) is None:
                return ""
            self._opened = True
            self._unread = self._unread[opening.end() :]
        whole = _CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return replace_surrogates(_ESCAPE.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), whole[0]))

    def finish(self) -> str:
        """Handles arguments of an unexpected shape: returns their only string, or else their raw text."""
        if self._opened:
            return ""
        with suppress(ValueError, RecursionError):
            value = json.loads(self._unread)
            if isinstance(value, dict):
                value = next(iter(value.values())) if len(value) == 1 else value.get(CUSTOM_ARGUMENT)
            if isinstance(value, str):
                return replace_surrogates(value)
        return self._unread


class OutputBuilder:
    """The same frames always give the same items, ids included."""

    def __init__(self, key: str, toolbox: Toolbox) -> None:
        self._key = key
        self._toolbox = toolbox
        self.items: list[Item] = []  # Only the finished items.
        self.finish_reason: FinishReason | None = None
        self._events: list[Event] = []
        self._open: Item | None = None
        self._pieces: list[str] = []
        self._custom = CustomInput()
        self._logprobs: list[dict[str, Any]] = []  # Those of the open message.
        self._held: list[dict[str, Any]] = []  # The logprobs of tokens whose text has not arrived yet.

    def feed(self, frame: Frame) -> list[Event]:
        for delta in frame.choices:
            self._read(delta)
        events = self._events
        self._events = []
        return events

    def _read(self, delta: Delta) -> None:
        self._held += [logprob_object(entry) for entry in delta.logprobs if entry.data]
        if delta.reasoning:
            self._enter("reasoning")
            self._write(delta.reasoning)
        if delta.text:
            self._enter("message")
            self._logprobs += self._held
            self._write(delta.text, logprobs=self._held)
        for call in delta.tool_calls:
            self._call(call)
        if delta.reasoning or delta.text or delta.tool_calls:
            self._held = []
        if delta.finish_reason:
            self.finish_reason = delta.finish_reason
            if not self._open:
                self._enter("message")
            self._close("completed" if delta.finish_reason in ("stop", "tool_calls") else "incomplete")

    def _enter(self, kind: str) -> None:
        if not self._open or self._open["type"] != kind:
            fields: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._add(kind, content=[], **fields)
            self._emit("response.content_part.added", part=self._part(kind, ""))

    def _call(self, call: ToolCallDelta) -> None:
        if call.name is not None:
            kind, name, namespace = self._toolbox.callee(call.name)
            fields: dict[str, Any] = {"name": name, _KINDS[kind][2]: ""}
            if kind == "tool_search_call":
                fields = {"execution": "client", "arguments": {}}
            self._add(kind, call_id=call.id, **fields, **({"namespace": namespace} if namespace else {}))
        is_custom = self._open and self._open["type"] == "custom_tool_call"
        self._write(self._custom.feed(call.arguments) if is_custom else call.arguments)

    def _add(self, kind: str, **fields: Any) -> None:
        self._close("completed")
        item_id = f"{_KINDS[kind][0]}_{self._key}_{len(self.items)}"
        self._open = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._pieces = []
        self._logprobs = []
        self._custom = CustomInput()
        self._events.append({"type": "response.output_item.added", "output_index": len(self.items), "item": self._open})

    def _write(self, text: str, **fields: Any) -> None:
        if text and self._open:
            self._pieces.append(text)
            if prefix := _KINDS[self._open["type"]][1]:
                self._emit(f"{prefix}.delta", delta=text, **fields)

    def _close(self, status: str) -> None:
        if not self._open:
            return
        item = self._open | {"status": status}
        kind = item["type"]
        if kind == "custom_tool_call":
            self._write(self._custom.finish())
        _, prefix, key = _KINDS[kind]
        text = "".join(self._pieces)
        if kind == "custom_tool_call" and status == "completed" and self._custom.is_unclosed:
            # A client would run any plain input, so it gets the broken JSON, as it would for a function.
            item["status"], text = "incomplete", "".join(self._custom.arguments)
        if prefix:
            self._emit(f"{prefix}.done", **{key: text}, **({"logprobs": self._logprobs} if kind == "message" else {}))
        if "content" in item:
            item["content"] = [self._part(kind, text)]
            self._emit("response.content_part.done", part=item["content"][0])
        else:
            item[key] = text
        if kind == "tool_search_call":
            with suppress(ValueError, RecursionError):
                item[key] = msgspec.json.decode(text)
        self._events.append({"type": "response.output_item.done", "output_index": len(self.items), "item": item})
        self.items.append(item)
        self._open = None

    def _part(self, kind: str, text: str) -> dict[str, Any]:
        if kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}

    def _emit(self, name: str, **fields: Any) -> None:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self.items)}
        content = {"content_index": 0} if "content" in self._open else {}
        self._events.append({"type": name, **place, **content, **fields})
