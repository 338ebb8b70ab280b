"""Input items as chat messages."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stoker.api.openai.responses.tools import CUSTOM_ARGUMENT, SEARCH, Name, flat_name
from stoker.checks import checked, unsupported
from stoker.generation.request.chat import check_content, image_part, text_reader
from stoker.images.input import ImageInput

Item = dict[str, Any]
BRING_TOOLS = ("additional_tools", "tool_search_output")


class _Call(Struct):
    call_id: str
    name: Name
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str = ""


def item_type(item: Item, name: str) -> str:
    implied = "item_reference" if item.get("id") and "role" not in item else "message"
    return str(checked(item.get("type") or implied, str, f"{name}.type"))


def listed(item: Item, fallback_id: str) -> Item:
    """A checked item in its full form, as `input_items` shows it."""
    item = {"status": "completed", **{key: value for key, value in item.items() if value is not None}}
    item |= {"id": str(item.get("id") or fallback_id), "type": item.get("type") or "message"}
    if item["type"] == "message" and isinstance(text := item["content"], str):
        kind = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [kind | {"text": text}]
    return item


def to_messages(items: list[Item]) -> list[dict[str, Any]]:
    """The reasoning, text and calls of one reply are separate items, and become one message again."""
    messages: list[dict[str, Any]] = []

    def reply(*, new: bool) -> dict[str, Any]:
        if new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        name = f"input[{index}]"
        kind, last = item_type(item, name), messages[-1] if messages else {}
        if kind == "message":
            role = checked(item.get("role"), Literal["system", "developer", "user", "assistant"], f"{name}.role")
            text = _content(item.get("content"), f"{name}.content", role)
            if role == "assistant":
                reply(new=bool(last.get("content")) and "tool_calls" not in last)["content"] += text
            else:
                messages.append({"role": role, "content": text})
        elif kind == "reasoning":
            key = "content" if item.get("content") else "summary"
            if thought := _content(item.get(key) or [], f"{name}.{key}", "assistant"):
                message = reply(new=bool(last.get("content") or last.get("tool_calls")))
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
        elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
            reply(new=False).setdefault("tool_calls", []).append(_call(kind, item, name))
        elif kind in ("function_call_output", "custom_tool_call_output", "tool_search_output"):
            output = _found(item, name) if kind == "tool_search_output" else item.get("output")
            call_id = checked(item.get("call_id"), str | None, f"{name}.call_id")
            output = _content(output, f"{name}.output", "tool")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        elif kind != "additional_tools":
            raise unsupported(f"{name}.type", f"An input item of type {kind!r}")
    return messages


def _call(kind: str, item: Item, name: str) -> dict[str, Any]:
    if kind == "tool_search_call":
        item = item | {"name": SEARCH, "call_id": item.get("call_id") or ""}
    call: _Call = checked(item, _Call, name)
    arguments = {CUSTOM_ARGUMENT: call.input} if kind == "custom_tool_call" else call.arguments
    return {"id": call.call_id, "function": {"name": flat_name(call.name, call.namespace), "arguments": arguments}}


def _found(item: Item, name: str) -> str:
    """The tools themselves join the request's, so their names are enough here."""
    tools = checked(item.get("tools"), list[dict[str, Any]], f"{name}.tools")
    return msgspec.json.encode({"now_available": [tool.get("name") for tool in tools]}).decode()


def _image(part: Mapping[str, Any], name: str) -> ImageInput:
    if part.get("file_id") is not None:
        raise unsupported(f"{name}.file_id")
    return image_part(checked(part.get("image_url"), str, f"{name}.image_url"), part, name)


_PARTS = dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), text_reader("text"))
_PARTS |= {"refusal": text_reader("refusal"), "input_image": _image}


def _content(content: Any, name: str, role: str) -> Any:
    return check_content(content, name, _PARTS, role)
