"""Anthropic's request body, and its conversion to a chat."""

from typing import Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta, Struct

from stoker.api.anthropic.blocks import AnthropicMessage, ToolReferenceBlock, read_history
from stoker.api.body import CheckedLater, DefaultType, GenerationBody, ModelBody, Name, Whole, select
from stoker.api.peer_fields import PEER_FIELDS
from stoker.api.replies import rename_fields
from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.request.chat import check_chat
from stoker.generation.request.content import TextPart
from stoker.generation.request.deferred_tools import Definitions, defer_tools
from stoker.generation.request.types import Chat, Constraint, Effort, Sampling, TokenLimit, Truncation, check_sampling
from stoker.protocol.sampling import SAMPLER_FIELDS, SamplerFields
from stoker.request_warnings import warn_ignored, warn_unread_keys
from stoker.text.capabilities import thinking_switches

IGNORED = {"metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics", "fallbacks"}
UNSUPPORTED: dict[str, Any] = {
    **PEER_FIELDS,
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("container", "compaction", "thread", "session"), ()),
}
_PLACEHOLDER_TOOL = "DeferredToolPlaceholder"  # Claude Code sends this deferred tool, and never loads it.
_CUSTOM_BY_DEFAULT = DefaultType(lambda tool: "custom" if tool.get("type") is None else str(tool["type"]))


class AnthropicTool(TypedDict, total=False):
    type: Literal["custom"]
    name: Required[Name]
    description: str | None
    input_schema: Required[dict[str, Any]]
    strict: bool | None
    defer_loading: bool | None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(TypedDict, total=False):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: TokenLimit
    display: Any


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(TypedDict, total=False):
    effort: Effort
    format: OutputFormat


class CountTokensBody(ModelBody, SamplerFields[None], total=False):
    messages: Required[Annotated[list[AnthropicMessage], Meta(min_length=1)]]
    system: str | list[TextPart | ToolReferenceBlock]
    tools: list[Annotated[Whole[AnthropicTool], _CUSTOM_BY_DEFAULT]]
    tool_choice: AnthropicToolChoice
    max_tokens: TokenLimit
    seed: int
    stop_sequences: str | list[str]
    thinking: ThinkingConfig
    context_management: CheckedLater[dict[str, Any]]
    truncation: Truncation
    chat_template_kwargs: dict[str, Any]
    output_config: OutputConfig
    output_format: OutputFormat  # The older name of output_config.format.


class MessagesBody(CountTokensBody, GenerationBody):
    pass


def read_request(body: CountTokensBody) -> tuple[Chat, Sampling, Constraint | None]:
    thinking = body.get("thinking", {})
    config = body.get("output_config", {})
    choice = body.get("tool_choice", AnthropicToolChoice())
    tools = [tool for tool in body.get("tools", []) if tool["name"] != _PLACEHOLDER_TOOL]
    functions = [_function(tool) for tool in tools]
    deferred = {one["name"]: one for tool, one in zip(tools, functions, strict=True) if tool.get("defer_loading")}
    turns = read_history(body.get("system", []), body["messages"], Definitions(deferred, "messages"))
    _warn_of_context_edits(body.get("context_management"))
    chat = check_chat(
        turns,
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking={"enabled": True, "disabled": False}.get(thinking.get("type", "")),
        reasoning_effort=config.get("effort"),
        continue_final_message=any(turn["role"] == "assistant" and not turn["tool_calls"] for turn in turns[-1:]),
        # Thinking is off unless it is asked for. A model without a switch is left to think.
        chat_template_kwargs=({} if thinking else thinking_switches(False)) | body.get("chat_template_kwargs", {}),
        truncation=body.get("truncation"),
    )
    chat = defer_tools(chat, deferred)

    given = select(body, [*SAMPLER_FIELDS, "max_tokens", "seed"])
    given |= {"stop": body.get("stop_sequences"), "thinking_budget": thinking.get("budget_tokens")}
    with rename_fields({"stop": "stop_sequences"}):
        sampling = check_sampling(given)

    constraint = None
    for name, wanted in (("output_format", body.get("output_format")), ("output_config.format", config.get("format"))):
        if wanted:
            if constraint:
                raise RequestError(f"{name} cannot be combined with {constraint.param}", param=name)
            constraint = Constraint("json_schema", wanted.schema, name)
    return chat, sampling, constraint


def _function(tool: AnthropicTool) -> dict[str, Any]:
    warn_unread_keys(tool, AnthropicTool.__annotations__, "tools")
    function = select(tool, ("name", "description")) | {"parameters": tool["input_schema"]} | select(tool, ["strict"])
    return {key: value for key, value in function.items() if value is not None}


def _warn_of_context_edits(management: Any) -> None:
    match management or None:
        case None | {"edits": [] | [{"keep": "all" | {"type": "all"}}]}:  # Stoker keeps everything anyway.
            return
    warn_ignored("context_management", "Stoker does not edit the history")


def _tool_choice(choice: AnthropicToolChoice) -> str | dict[str, Any]:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    return {"function": {"name": checked(choice.name, Name, "tool_choice.name")}}
