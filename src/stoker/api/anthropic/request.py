"""The body of /v1/messages, which count_tokens shares."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker.api.anthropic.history import read_history
from stoker.api.dialect import dismiss_rest, inline, known_as, required, take
from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.generation.request.chat import check_chat
from stoker.generation.request.types import Chat, Constraint, Count, Effort, Request, SchedulingOptions, check_sampling

_SAMPLING = {"stop": "stop_sequences"} | {
    name: name for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")
}
_HINTS = {
    "metadata", "service_tier", "speed", "inference_geo", "cache_control", "context_management", "diagnostics",
    "fallbacks", "thinking.display", "output_config.task_budget",
}  # fmt: skip
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("container", "compaction", "thread", "session"), ()),
}


class _Tool(Struct):
    name: Annotated[str, Meta(min_length=1)]
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


def read_request(fields: dict[str, Any], scheduling: SchedulingOptions) -> Request:
    """Takes every field that is left."""
    inline(fields, "thinking")
    inline(fields, "output_config")
    chat = _take_chat(fields)
    sampling = {ours: fields.pop(theirs, None) for ours, theirs in _SAMPLING.items()}
    with known_as(_SAMPLING):
        checked_sampling = check_sampling(sampling | {"thinking_budget": take(fields, "thinking.budget_tokens", Count)})
    constraint = None
    for name in ("output_format", "output_config.format"):  # the first is the older name
        if wanted := take(fields, name, _Format):
            if constraint:
                raise RequestError(f"{name} cannot be combined with {constraint.param}", param=name)
            constraint = Constraint("json_schema", wanted.schema, name)
    dismiss_rest(fields, _UNSUPPORTED, _HINTS)
    return scheduling.request(chat, checked_sampling, constraint=constraint)


def _take_chat(fields: dict[str, Any]) -> Chat:
    turns = read_history(fields.pop("system", None), required(fields, "messages"))
    tools = take(fields, "tools", list[dict[str, Any]]) or []
    choice = take(fields, "tool_choice", _ToolChoice) or _ToolChoice()
    thinking = take(fields, "thinking.type", Literal["enabled", "disabled", "adaptive", "between_tools"])
    return check_chat(
        turns,
        tools=[_function(tool, f"tools[{index}]") for index, tool in enumerate(tools)],
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking={"enabled": True, "disabled": False}.get(thinking),
        reasoning_effort=take(fields, "output_config.effort", Effort),
        continue_final_message=any(turn["role"] == "assistant" and not turn["tool_calls"] for turn in turns[-1:]),
    )


def _function(given: dict[str, Any], name: str) -> dict[str, Any]:
    if given.get("type") not in (None, "custom"):
        raise unsupported(f"{name}.type", f"The built-in tool {given['type']!r}")
    tool: _Tool = checked(given, _Tool, name)
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _tool_choice(choice: _ToolChoice) -> str | dict[str, Any]:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    return {"function": {"name": checked(choice.name, Annotated[str, Meta(min_length=1)], "tool_choice.name")}}
