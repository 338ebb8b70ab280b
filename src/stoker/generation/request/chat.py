"""Checks a conversation's messages and tools, which are in OpenAI's shapes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Required, TypedDict, Unpack

import msgspec
from msgspec import Meta, Struct

from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.generation.request.content import (
    CHAT_PARTS,
    ImagePart,
    RefusalPart,
    TextPart,
    check_content,
    has_image_objects,
)
from stoker.generation.request.types import GRAMMAR_KEY, Chat, Effort, Truncation
from stoker.json_limits import JsonBudget
from stoker.request_warnings import warn_unread_keys
from stoker.text.dates import split_date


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
    date, variables = split_date(option("chat_template_kwargs", dict[str, Any]) or {})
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
        template_variables=variables or None,
        date=date,
        truncation=option("truncation", Truncation),
    )


def _as_dicts(messages: Any) -> list[dict[str, Any]]:
    """Checks the messages as JSON, except for content with image objects."""
    with_images = {}
    if isinstance(messages, Sequence) and not isinstance(messages, str | bytes):
        contents = (turn.get("content") if isinstance(turn, Mapping) else None for turn in messages)
        with_images = {index: content for index, content in enumerate(contents) if has_image_objects(content)}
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
