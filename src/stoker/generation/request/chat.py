"""Checks a conversation's messages, content parts and tools, which are in OpenAI's shapes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Required, TypedDict, Unpack

import msgspec
from msgspec import Meta, Struct

from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.generation.request.types import GRAMMAR_KEY, Chat, Effort, Truncation
from stoker.images.input import ImageInput, Parts, images_in, join_parts
from stoker.json_limits import JsonBudget
from stoker.request_warnings import warn, warn_unread_keys

PartReader = Callable[[Mapping[str, Any], str], str | ImageInput]  # takes a content part and its name for errors
Detail = Literal["auto", "low", "high", "original"] | None
_FILE_TYPES = ("file", "input_file", "document")


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_effort: Effort | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    truncation: Truncation | None


class _Signature(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


_FUNCTION_KEYS = (*_Signature.__struct_fields__, GRAMMAR_KEY)


class _Tool(Struct):
    function: _Signature
    type: Literal["function"] = "function"


class _AllowedTools(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: PastFunction
    id: str | None = None


class ImageUrl(Struct):
    url: str
    detail: Detail = None


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class ImagePart(TypedDict, total=False):
    type: Required[Literal["image_url", "image"]]
    image_url: str | ImageUrl
    image: Any
    detail: Detail


_Role = Literal["system", "developer", "user", "assistant", "tool"]


class ChatMessage(TypedDict, total=False):
    """`check_chat` checks each field against its type here, and each content part with its reader in `CHAT_PARTS`."""

    role: Required[_Role]
    content: str | list[TextPart | RefusalPart | ImagePart] | None
    name: str | None
    reasoning_content: str | None
    reasoning: str | None
    refusal: str | None
    tool_calls: list[PastCall] | None
    tool_call_id: str | None
    prefix: Any


def check_chat(messages: Any, **options: Unpack[ChatOptions]) -> Chat:
    def option(name: str, schema: Any) -> Any:
        return checked(options.get(name), schema | None, name)

    dicts = _as_dicts(messages)
    tools = _by_name(option("tools", list[dict[str, Any]]) or [])
    choice: Any = option("tool_choice", Literal["auto", "none", "required"] | dict[str, Any])
    named = None
    asked: set[str] = set()
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = checked(choice.get("allowed_tools"), _AllowedTools, "tool_choice.allowed_tools")
        choice = allowed.mode
        asked = {tool.function.name for tool in allowed.tools}
        tools = {name: tool for name, tool in tools.items() if name in asked}
    elif isinstance(choice, dict):
        named = checked(choice, _Tool, "tool_choice").function.name
        choice = "required"
        asked = {named}
    if asked - tools.keys() or (choice == "required" and not tools):
        raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
    continues = bool(option("continue_final_message", bool) or dicts[-1].get("prefix"))
    if continues and dicts[-1].get("role") != "assistant":
        raise RequestError("Only a final assistant message can be continued", param="continue_final_message")
    if continues and dicts[-1].get("tool_calls"):
        raise RequestError("A message with tool calls cannot be continued", param="continue_final_message")
    budget = JsonBudget()  # for the arguments of all past calls
    return Chat(
        messages=[_check_message(message, f"messages[{index}]", budget) for index, message in enumerate(dicts)],
        tools=list(tools.values()) or None,
        tool_choice=choice or "auto",
        named_tool=named,
        parallel_tool_calls=option("parallel_tool_calls", bool) is not False,
        thinking=option("thinking", bool),
        reasoning_effort=option("reasoning_effort", Effort),
        continues=continues,
        template_variables=option("chat_template_kwargs", dict[str, Any]),
        truncation=option("truncation", Truncation),
    )


def _as_dicts(messages: Any) -> list[dict[str, Any]]:
    """Checks the messages as JSON, except for content with image objects."""
    with_images = {}
    if isinstance(messages, Sequence) and not isinstance(messages, str | bytes):
        contents = (turn.get("content") if isinstance(turn, Mapping) else None for turn in messages)
        with_images = {index: content for index, content in enumerate(contents) if _has_image_objects(content)}
        messages = [{**turn, "content": ""} if index in with_images else turn for index, turn in enumerate(messages)]
    dicts: list[dict[str, Any]] = checked(messages, Annotated[list[dict[str, Any]], Meta(min_length=1)], "messages")
    for index, content in with_images.items():
        dicts[index]["content"] = content
    return dicts


def _by_name(tools: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Refuses different tools with one name, since a call carries only the name."""
    found: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        name = checked(tool, _Tool, f"tools[{index}]").function.name
        warn_unread_keys(tool["function"], _FUNCTION_KEYS, "tools")
        if found.setdefault(name, tool) != tool:
            raise RequestError(f"Invalid tools[{index}]: another tool is called {name!r}", param=f"tools[{index}]")
    return found


def _check_message(given: dict[str, Any], name: str, budget: JsonBudget) -> dict[str, Any]:
    def field(key: str) -> Any:
        return (
            None if given.get(key) is None else checked(given[key], ChatMessage.__annotations__[key], f"{name}.{key}")
        )

    role = checked(given.get("role"), _Role, f"{name}.role")
    for key in ("audio", "function_call"):
        if given.get(key):
            raise unsupported(f"{name}.{key}")
    warn_unread_keys(given, ChatMessage.__annotations__, "messages")
    content = given.get("content")
    if content in (None, "") and role in ("assistant", "tool"):
        content = field("refusal") or ""
    message: dict[str, Any] = {"role": role, "content": check_content(content, f"{name}.content", CHAT_PARTS, role)}
    for key in ("name", "tool_call_id"):
        if (value := field(key)) is not None:
            message[key] = value
    if reasoning := field("reasoning_content" if given.get("reasoning_content") else "reasoning"):
        message["reasoning_content"] = reasoning
    if calls := field("tool_calls"):
        message["tool_calls"] = [_template_call(call, f"{name}.tool_calls", budget) for call in calls]
    return message


def _template_call(call: PastCall, name: str, budget: JsonBudget) -> dict[str, Any]:
    """Templates expect arguments as an object. Invalid JSON stays text, so the conversation can continue."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        budget.spend(arguments, name)
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=dict)
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def check_content(content: Any, name: str, readers: Mapping[str, PartReader], role: str) -> str | Parts:
    """`readers` maps each accepted part type to its reader."""
    if isinstance(content, str):
        return content
    parts = content if _has_image_objects(content) else checked(content, str | list[dict[str, Any]], name)
    read = parts if isinstance(parts, Parts) else join_parts(_read_parts(parts, name, readers, role))
    images = images_in(read)
    if images and role not in ("user", "tool"):
        message = f"Invalid {images[0].name}: only a user's message or a tool's result can hold an image"
        raise RequestError(message, param=images[0].name)
    return read


def _read_parts(
    parts: Sequence[Any], name: str, readers: Mapping[str, PartReader], role: str
) -> list[str | ImageInput]:
    read = []
    for index, given in enumerate(parts):
        part = given if isinstance(given, Mapping) else checked(given, dict[str, Any], f"{name}[{index}]")
        kind = checked(part.get("type"), str, f"{name}[{index}].type")
        path = f"{name}[{index}]"
        if role == "tool" and part.get("file_id"):
            kind = "file"
        elif role == "tool" and kind not in readers and isinstance(part.get("text"), str):  # another API's text part
            kind = "text"
        read.append(readers[kind](part, path) if kind in readers else unreadable_part(kind, path, role))
    return read


def unreadable_part(kind: str, name: str, role: str) -> str:
    """Returns a note for a part of a tool's result. In any other message, the part is refused."""
    if role != "tool":
        raise unsupported_part(kind, name)
    what = "PDFs or other files" if kind in _FILE_TYPES else f"content of type {kind[:64]!r}"
    return omission_note(name, f"this model cannot read {what}")


def unsupported_part(kind: str, name: str) -> RequestError:
    if kind in _FILE_TYPES:  # On these words, Claude Code removes the file from its history.
        message = f"This model does not support PDF input or other files, but {name} has the type {kind!r}"
        return RequestError(message, param=f"{name}.type", code="unsupported_parameter")
    return unsupported(f"{name}.type", f"Content of type {kind!r} in {name}")


def omission_note(name: str, reason: str) -> str:
    """Returns the text that replaces a part of a tool's result.

    An agent sends the result with every later request, so refusing it would end the session.
    """
    warn("omitted_content", name, f"{name} was replaced with a note to the model: {reason}")
    return f"[Part of this result was left out: {reason}.]"


def _has_image_objects(content: Any) -> bool:
    """Returns whether the content may hold bytes, paths or PIL images, which are not JSON."""
    if not isinstance(content, list | tuple):
        return False
    kinds = (part.get("type") for part in content if isinstance(part, Mapping))
    return isinstance(content, Parts) or any(isinstance(kind, str) and kind == "image" for kind in kinds)


def text_reader(key: str) -> PartReader:
    return lambda part, name: checked(part.get(key), str, f"{name}.{key}")


def image_part(source: Any, part: Mapping[str, Any], name: str) -> ImageInput:
    return ImageInput(source, name, low_detail=checked(part.get("detail"), Detail, f"{name}.detail") == "low")


def _image_url(part: Mapping[str, Any], name: str) -> ImageInput:
    image = checked(part.get("image_url"), ImagePart.__annotations__["image_url"], f"{name}.image_url")
    if isinstance(image, str):
        return image_part(image, part, name)
    return ImageInput(image.url, name, low_detail=image.detail == "low")


CHAT_PARTS: dict[str, PartReader] = {
    "text": text_reader("text"),
    "refusal": text_reader("refusal"),
    "image_url": _image_url,
    "image": lambda part, name: image_part(part.get("image"), part, name),
}
