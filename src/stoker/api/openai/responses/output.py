"""Frames as output items, and as the events that build them. One item is open at a time."""

from contextlib import suppress
from typing import Any

import msgspec

from stoker.api.logprobs import logprob_object
from stoker.api.openai.responses.custom_input import CustomInput
from stoker.api.openai.responses.items import Item
from stoker.api.openai.responses.tools import Toolbox
from stoker.generation.frames import Delta, FinishReason, Frame, ToolCallDelta

Event = dict[str, Any]

# For each type of item: how its id begins, the events that carry its text, and the key that holds the whole text.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", None, "arguments"),
}


class Output:
    """The same frames always give the same items, ids included."""

    def __init__(self, key: str, toolbox: Toolbox) -> None:
        self._key = key
        self._toolbox = toolbox
        self.items: list[Item] = []  # those that are done
        self.finish_reason: FinishReason | None = None
        self._events: list[Event] = []
        self._open: Item | None = None
        self._pieces: list[str] = []
        self._custom = CustomInput()
        self._logprobs: list[dict[str, Any]] = []  # of the open message
        self._held: list[dict[str, Any]] = []  # of tokens whose text has not come yet

    def feed(self, frame: Frame) -> list[Event]:
        for delta in frame.choices:
            self._read(delta)
        events, self._events = self._events, []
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
        self._pieces, self._logprobs, self._custom = [], [], CustomInput()
        self._events.append({"type": "response.output_item.added", "output_index": len(self.items), "item": self._open})

    def _write(self, text: str, **fields: Any) -> None:
        if text and self._open:
            self._pieces.append(text)
            if family := _KINDS[self._open["type"]][1]:
                self._emit(f"{family}.delta", delta=text, **fields)

    def _close(self, status: str) -> None:
        if not self._open:
            return
        item = self._open | {"status": status}
        kind = item["type"]
        if kind == "custom_tool_call":
            self._write(self._custom.finish())
        (_, family, key), text = _KINDS[kind], "".join(self._pieces)
        if family:
            self._emit(f"{family}.done", **{key: text}, **({"logprobs": self._logprobs} if kind == "message" else {}))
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
        self._events.append(
            {"type": name, **place, **({"content_index": 0} if "content" in self._open else {}), **fields}
        )
