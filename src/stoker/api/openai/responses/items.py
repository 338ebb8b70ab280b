"""The types of input items, and their conversion to chat messages."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict, get_args

from stoker.api.body import CheckedLater, DefaultType, Name, Whole
from stoker.api.openai.responses.tools import CUSTOM_ARGUMENT, SEARCH, Toolbox, flat_name
from stoker.checks import checked, unsupported
from stoker.generation.request.content import Detail, RefusalPart, check_content, image_part, text_reader
from stoker.images.input import ImageInput
from stoker.request_warnings import warn

Item = dict[str, Any]  # A checked `InputItem`, or an output item.
_TextType = Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]


class ItemText(TypedDict):
    type: _TextType
    text: str


class ItemImage(TypedDict, total=False):
    type: Required[Literal["input_image"]]
    image_url: str
    detail: Detail


_Content = CheckedLater[str | list[ItemText | RefusalPart | ItemImage]]


class MessageItem(TypedDict):
    type: NotRequired[Literal["message"]]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class ReasoningItem(TypedDict, total=False):
    type: Required[Literal["reasoning"]]
    content: _Content
    summary: _Content


class _Call(TypedDict, total=False):
    namespace: str | None
    arguments: str | dict[str, Any] | None
    input: str


class CallItem(_Call):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: Name


class SearchCallItem(_Call):
    type: Literal["tool_search_call"]
    call_id: NotRequired[Any]


class CallOutputItem(TypedDict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: NotRequired[str]
    output: _Content


class SearchOutputItem(TypedDict):
    type: Literal["tool_search_output"]
    call_id: NotRequired[str]
    tools: list[dict[str, Any]]


class AdditionalToolsItem(TypedDict):
    type: Literal["additional_tools"]
    tools: Any  # The Toolbox checks them.


class ItemReference(TypedDict):
    type: NotRequired[Literal["item_reference"]]
    id: Any


InputItem = Annotated[
    MessageItem | ReasoningItem | Whole[CallItem] | Whole[SearchCallItem] | CallOutputItem | SearchOutputItem
    | AdditionalToolsItem | ItemReference,
    DefaultType(lambda item: "item_reference" if item.get("id") and "role" not in item else "message"),
]  # fmt: skip


def normalize_item(item: Item, fallback_id: str) -> Item:
    """Returns an item in its full form, as `input_items` lists it."""
    item = {"status": "completed", **{key: value for key, value in item.items() if value is not None}}
    item["id"] = str(item.get("id") or fallback_id)
    if item["type"] == "message" and isinstance(item["content"], str):
        kind = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [kind | {"text": item["content"]}]
    return item


def to_messages(items: list[Item], toolbox: Toolbox, start: int) -> list[dict[str, Any]]:
    """Joins the reasoning, text and call items of one reply into one message. Items before `start` are skipped."""
    messages: list[dict[str, Any]] = []

    def reply(*, new: bool) -> dict[str, Any]:
        if new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items[start:], start):
        name = f"input[{index}]"
        kind = item["type"]
        last = messages[-1] if messages else {}
        if kind == "message":
            content = check_content(item["content"], f"{name}.content", _PARTS, item["role"])
            if item["role"] == "assistant":
                reply(new=bool(last.get("content")) and "tool_calls" not in last)["content"] += content
            else:
                messages.append({"role": item["role"], "content": content})
        elif kind == "reasoning":
            key = "content" if item.get("content") else "summary"
            if thought := check_content(item.get(key) or [], f"{name}.{key}", _PARTS, "assistant"):
                message = reply(new=bool(last.get("content") or last.get("tool_calls")))
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
            elif item.get("encrypted_content"):
                warn("omitted_content", "input", "Encrypted reasoning was left out, because Stoker cannot read it")
        elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
            reply(new=False).setdefault("tool_calls", []).append(_call(item, name))
        elif kind == "additional_tools":
            messages.append({"role": "developer", "content": _definitions(item, toolbox)})
        else:
            output = _definitions(item, toolbox) if kind == "tool_search_output" else item["output"]
            content = check_content(output, f"{name}.output", _PARTS, "tool")
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
    return messages


def _call(item: Item, param: str) -> dict[str, Any]:
    kind = item["type"]
    name = flat_name(SEARCH if kind == "tool_search_call" else item["name"], item.get("namespace"))
    arguments = {CUSTOM_ARGUMENT: item.get("input", "")} if kind == "custom_tool_call" else item.get("arguments")
    return {"id": checked(item.get("call_id") or "", str, param), "function": {"name": name, "arguments": arguments}}


def _definitions(item: Item, toolbox: Toolbox) -> str:
    return "\n".join(toolbox.definitions(item["tools"])) or "No tool was found."


def _image(part: Mapping[str, Any], name: str) -> ImageInput:
    if part.get("file_id") is not None:
        raise unsupported(f"{name}.file_id")
    return image_part(checked(part.get("image_url"), str, f"{name}.image_url"), part, name)


_PARTS = dict.fromkeys(get_args(_TextType), text_reader("text"))
_PARTS |= {"refusal": text_reader("refusal"), "input_image": _image}
