"""Checking a conversation and its tools, which callers write in OpenAI's shapes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict, Unpack

import msgspec
from msgspec import Meta, Struct

from stoker.errors import RequestError
from stoker.generation.content import CHAT_PARTS, check_content, holds_objects
from stoker.generation.request import Chat, Effort, checked, unsupported


class ChatOptions(TypedDict, total=False):
    """None means absent."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_effort: Effort | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


def check_chat(messages: Any, **options: Unpack[ChatOptions]) -> Chat:
    def option(name: str, schema: Any) -> Any:
        return checked(options.get(name), schema | None, name)

    turns = _as_dicts(messages)
    tools = _by_name(option("tools", list[dict[str, Any]]) or [])
    choice: Any = option("tool_choice", Literal["auto", "none", "required"] | dict[str, Any])
    named, asked = None, set()
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = checked(choice.get("allowed_tools"), _AllowedTools, "tool_choice.allowed_tools")
        choice, asked = allowed.mode, {tool.function.name for tool in allowed.tools}
        tools = {name: tool for name, tool in tools.items() if name in asked}
    elif isinstance(choice, dict):
        named = checked(choice, _Tool, "tool_choice").function.name
        choice, asked = "required", {named}
    if asked - tools.keys() or (choice == "required" and not tools):
        raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
    continues = bool(option("continue_final_message", bool) or turns[-1].get("prefix"))
    if continues and turns[-1].get("role") != "assistant":
        raise RequestError("Only a final assistant message can be continued", param="continue_final_message")
    if continues and turns[-1].get("tool_calls"):
        raise RequestError("A message with tool calls cannot be continued", param="continue_final_message")
    return Chat(
        messages=[_check_message(turn, f"messages[{index}]") for index, turn in enumerate(turns)],
        tools=list(tools.values()) or None,
        tool_choice=choice or "auto",
        named_tool=named,
        parallel_tool_calls=option("parallel_tool_calls", bool) is not False,
        thinking=option("thinking", bool),
        reasoning_effort=option("reasoning_effort", Effort),
        continues=continues,
        template_variables=option("chat_template_kwargs", dict[str, Any]),
    )


class _Signature(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Signature
    type: Literal["function"] = "function"


class _AllowedTools(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _PastCall(Struct):
    function: _Function
    id: str | None = None


def _as_dicts(messages: Any) -> list[dict[str, Any]]:
    """Content with images in it is set aside while the rest is checked as JSON."""
    aside = {}
    if isinstance(messages, Sequence) and not isinstance(messages, str | bytes):
        contents = (turn.get("content") if isinstance(turn, Mapping) else None for turn in messages)
        aside = {index: content for index, content in enumerate(contents) if holds_objects(content)}
        messages = [{**turn, "content": ""} if index in aside else turn for index, turn in enumerate(messages)]
    turns: list[dict[str, Any]] = checked(messages, Annotated[list[dict[str, Any]], Meta(min_length=1)], "messages")
    for index, content in aside.items():
        turns[index]["content"] = content
    return turns


def _by_name(tools: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A call carries only the name, so it could not say which of two schemas it follows."""
    found: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        name = checked(tool, _Tool, f"tools[{index}]").function.name
        if found.setdefault(name, tool) != tool:
            raise RequestError(f"Invalid tools[{index}]: another tool is called {name!r}", param=f"tools[{index}]")
    return found


def _check_message(given: dict[str, Any], name: str) -> dict[str, Any]:
    role = checked(given.get("role"), Literal["system", "developer", "user", "assistant", "tool"], f"{name}.role")
    for key in ("audio", "function_call"):
        if given.get(key):
            raise unsupported(f"{name}.{key}")
    content = given.get("content")
    if content is None and role in ("assistant", "tool"):
        content = ""
    message: dict[str, Any] = {"role": role, "content": check_content(content, f"{name}.content", CHAT_PARTS, role)}
    for key in ("name", "tool_call_id"):
        if given.get(key) is not None:
            message[key] = checked(given[key], str, f"{name}.{key}")
    key = "reasoning_content" if given.get("reasoning_content") else "reasoning"
    if reasoning := checked(given.get(key), str | None, f"{name}.{key}"):
        message["reasoning_content"] = reasoning
    if calls := checked(given.get("tool_calls"), list[_PastCall] | None, f"{name}.tool_calls"):
        message["tool_calls"] = [_template_call(call) for call in calls]
    return message


def _template_call(call: _PastCall) -> dict[str, Any]:
    """Templates expect arguments as an object. Broken ones stay text, so that the conversation can go on."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=dict)
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
