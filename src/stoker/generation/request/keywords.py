"""Builds requests from the library's keywords, which may also hold Python classes and functions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypedDict

from stoker.checks import checked, require_known
from stoker.errors import RequestError
from stoker.generation.frames import Parsed
from stoker.generation.request import types
from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.constraints import Constraints, take_constraint
from stoker.generation.request.python_types import function_tool, is_type, parse_as, type_schema
from stoker.protocol.request import Priority

Messages = str | Sequence[Mapping[str, Any]]  # A string is one user message.


class SchedulingKeywords(TypedDict, total=False):
    priority: Priority | None
    cache_salt: str | None
    adapter: str | None


# `json_schema` and `tools` take more here than over HTTP, whose types these extend.
class InfillKeywords(types.Sampling, Constraints, SchedulingKeywords, Generic[Parsed], total=False):
    json_schema: type[Parsed] | Mapping[str, Any] | None  # type: ignore[misc]


class RawKeywords(InfillKeywords[Parsed], types.ExtraOutputs, total=False):
    return_progress: bool | None


class ChatKeywords(RawKeywords[Parsed], ChatOptions, total=False):
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None  # type: ignore[misc]


class ScoreKeywords(SchedulingKeywords, ChatOptions, total=False):
    """Nothing is sampled, so these only shape and schedule the prompt."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None  # type: ignore[misc]


JSON_KEYWORDS = ChatKeywords.__annotations__ | Constraints.__annotations__ | ChatOptions.__annotations__  # as over HTTP


def chat_request(messages: Any, **keywords: Any) -> types.Request:
    require_known(keywords, ChatKeywords.__annotations__)
    messages = _as_messages(messages)
    if isinstance(tools := keywords.get("tools"), list | tuple):
        keywords["tools"] = [
            function_tool(one, f"tools[{at}]") if callable(one) else one for at, one in enumerate(tools)
        ]
    elif callable(tools):
        raise RequestError("Invalid tools: it must be a list, even for one function", param="tools")
    scheduling = types.take_scheduling(keywords)
    chat = check_chat(messages, **{name: keywords.pop(name, None) for name in ChatOptions.__annotations__})
    return _request(chat, scheduling, keywords)


def raw_request(prompt: Any, echo: Any = False, input_embeds: Any = None, **keywords: Any) -> types.Request:
    require_known(keywords, [*RawKeywords.__annotations__, "echo", "input_embeds"])
    if echo and is_type(keywords.get("json_schema")):
        raise RequestError("echo cannot be combined with a class as json_schema", param="echo")
    scheduling = types.take_scheduling(keywords)
    return _request(types.check_raw(prompt, echo, input_embeds), scheduling, keywords)


def take_typed_constraint(keywords: dict[str, Any]) -> types.Constraint | None:
    """Like `take_constraint`, but `json_schema` may be a class."""
    if is_type(schema := keywords.get("json_schema")):
        keywords["json_schema"] = type_schema(schema, "json_schema")
    elif not (schema is None or isinstance(schema, Mapping)):  # An instance's fields would pass for a schema.
        message = f"Invalid json_schema: expected a dict or a class, got an instance of {type(schema).__name__}"
        raise RequestError(message, param="json_schema")
    if is_type(keywords.get("response_format")):
        raise RequestError("Invalid response_format: pass a class as json_schema", param="response_format")
    return take_constraint(keywords)


def parser_for(keywords: Mapping[str, Any]) -> Callable[[str], Any] | None:
    """Returns what turns a reply's text into an instance, if `json_schema` is a class."""
    return partial(parse_as, schema) if is_type(schema := keywords.get("json_schema")) else None


def _as_messages(given: Any) -> Any:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    expected = "Invalid messages: expected a text or a list of messages"
    if isinstance(given, Mapping) or not isinstance(given, Iterable):  # An empty cell of a table is NaN or None.
        raise RequestError(f"{expected}, got {type(given).__name__}", param="messages")
    if isinstance(given, list | tuple) and given and all(isinstance(one, str) for one in given):
        raise RequestError(f"{expected}, got a list of texts; use map for many chats", param="messages")
    return given


def _request(
    prompt: types.Chat | types.Raw, scheduling: types.SchedulingOptions, keywords: dict[str, Any]
) -> types.Request:
    constraint = take_typed_constraint(keywords)
    extra = types.take_extra_outputs(keywords)
    progress = bool(checked(keywords.pop("return_progress", None), bool | None, "return_progress"))
    sampling = types.check_sampling(keywords)
    return scheduling.request(prompt, sampling, constraint=constraint, extra_outputs=extra, return_progress=progress)
