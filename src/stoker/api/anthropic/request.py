"""Anthropic's request body, and its conversion to a chat."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

from msgspec import Meta, Struct

from stoker.api.body import DefaultType, GenerationBody, ModelBody, Name, Whole, select
from stoker.api.replies import rename_error_fields
from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.generation.request.chat import TextPart, check_chat
from stoker.generation.request.types import Chat, Constraint, Count, Effort, Sampling, check_sampling
from stoker.images.input import Base64, ImageInput, join_parts
from stoker.protocol.sampling import SAMPLER_FIELDS, SamplerFields

IGNORED = {
    "metadata", "service_tier", "speed", "inference_geo", "cache_control", "context_management", "diagnostics",
    "fallbacks", "output_config.task_budget",
}  # fmt: skip
UNSUPPORTED: dict[str, Any] = {
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("container", "compaction", "thread", "session"), ()),
}
# Claude Code starts its system prompt with this line. It differs between requests, so it would prevent cache hits.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE_PREFIX = "stoker:"
_CUSTOM_BY_DEFAULT = DefaultType(lambda tool: "custom" if tool.get("type") is None else str(tool["type"]))


class Base64Source(Struct, tag="base64"):
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class ImageBlock(TypedDict):
    type: Literal["image"]
    source: Base64Source | UrlSource


class ToolReferenceBlock(TypedDict):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: NotRequired[str]


class RedactedThinkingBlock(TypedDict):
    type: Literal["redacted_thinking"]  # It is skipped, because only Anthropic can decrypt it.


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[str | list[TextPart | ImageBlock | ToolReferenceBlock]]
    is_error: NotRequired[bool]


_Block = (
    TextPart | ImageBlock | ToolReferenceBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock
)


class AnthropicMessage(TypedDict, total=False):
    role: Required[Literal["user", "assistant", "system"]]
    content: str | list[_Block]
    clear_at: Literal["next_user_message", "never"]


class AnthropicTool(TypedDict, total=False):
    type: Literal["custom"]
    name: Required[Name]
    description: str | None
    input_schema: Required[dict[str, Any]]
    strict: bool | None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(TypedDict, total=False):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count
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
    max_tokens: Count
    seed: int
    stop_sequences: str | list[str]
    thinking: ThinkingConfig
    output_config: OutputConfig
    output_format: OutputFormat  # The older name of output_config.format.


class MessagesBody(CountTokensBody, GenerationBody):
    pass


def signature(hidden: str = "") -> str:
    """Returns a thinking block's signature. It proves nothing, but carries hidden thinking back with the history."""
    return _SIGNATURE_PREFIX + base64.b64encode(hidden.encode()).decode()


def _hidden_thinking(signature: str) -> str:
    """Returns "" for another server's signature."""
    encoded = signature.removeprefix(_SIGNATURE_PREFIX)
    try:
        return base64.b64decode(encoded).decode() if encoded != signature else ""
    except ValueError:
        return ""


def read_request(body: CountTokensBody) -> tuple[Chat, Sampling, Constraint | None]:
    thinking = body.get("thinking", {})
    config = body.get("output_config", {})
    choice = body.get("tool_choice", AnthropicToolChoice())
    turns = _read_history(body)
    chat = check_chat(
        turns,
        tools=[_function(tool) for tool in body.get("tools", [])],
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking={"enabled": True, "disabled": False}.get(thinking.get("type", "")),
        reasoning_effort=config.get("effort"),
        continue_final_message=any(turn["role"] == "assistant" and not turn["tool_calls"] for turn in turns[-1:]),
    )

    given = select(body, [*SAMPLER_FIELDS, "max_tokens", "seed"])
    given |= {"stop": body.get("stop_sequences"), "thinking_budget": thinking.get("budget_tokens")}
    with rename_error_fields({"stop": "stop_sequences"}):
        sampling = check_sampling(given)

    constraint = None
    for name, wanted in (("output_format", body.get("output_format")), ("output_config.format", config.get("format"))):
        if wanted:
            if constraint:
                raise RequestError(f"{name} cannot be combined with {constraint.param}", param=name)
            constraint = Constraint("json_schema", wanted.schema, name)
    return chat, sampling, constraint


def _function(tool: AnthropicTool) -> dict[str, Any]:
    function = select(tool, ("name", "description")) | {"parameters": tool["input_schema"]} | select(tool, ["strict"])
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _tool_choice(choice: AnthropicToolChoice) -> str | dict[str, Any]:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    return {"function": {"name": checked(choice.name, Name, "tool_choice.name")}}


def _read_history(body: CountTokensBody) -> list[dict[str, Any]]:
    texts = _texts(body.get("system", []), "system")
    texts = [text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text for text in texts]
    turns = [_turn("system", texts)] if any(texts) else []

    last_user = max((index for index, message in enumerate(body["messages"]) if message["role"] == "user"), default=0)
    for index, message in enumerate(body["messages"]):
        name = f"messages[{index}].content"
        content = message.get("content")
        if message["role"] == "system":
            if content and not (message.get("clear_at") == "next_user_message" and index < last_user):
                turns.append(_turn("system", _texts(content, name)))
        elif content is None:
            raise RequestError(f"{name} is required", param=name)
        else:
            turns += _user_turns(content, name) if message["role"] == "user" else [_assistant_turn(content, name)]
    return turns


def _user_turns(content: str | list[_Block], name: str) -> list[dict[str, Any]]:
    """Puts tool results first, because templates expect them right after their calls."""
    turns = []
    parts = []
    for block, path in _blocks(content, name, "text", "image", "tool_result"):
        if block["type"] == "tool_result":
            turns.append(_result_turn(block, path))
        else:
            parts.append(_part(block, path))
    return [*turns, _turn("user", parts)] if parts or not turns else turns


def _result_turn(block: ToolResultBlock, name: str) -> dict[str, Any]:
    blocks = _blocks(block.get("content", []), f"{name}.content", "text", "image", "tool_reference")
    parts = list(filter(None, (_part(inner, path) for inner, path in blocks)))
    if block.get("is_error"):  # Templates have no flag for errors.
        opening = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {opening}")
    return _turn("tool", parts) | {"tool_call_id": block["tool_use_id"]}


def _part(block: TextPart | ToolReferenceBlock | ImageBlock, name: str) -> str | ImageInput:
    if block["type"] == "image":
        source = block["source"]
        return ImageInput(Base64(source.data) if isinstance(source, Base64Source) else source.url, name)
    return block["text"] if block["type"] == "text" else block["tool_name"]


def _assistant_turn(content: str | list[_Block], name: str) -> dict[str, Any]:
    texts = []
    thoughts = []
    calls = []
    for block, _path in _blocks(content, name, "text", "thinking", "redacted_thinking", "tool_use"):
        if block["type"] == "text":
            texts.append(block["text"])
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"] or _hidden_thinking(block.get("signature", "")))
        elif block["type"] == "tool_use":
            calls.append({"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}})
    return _turn("assistant", texts) | {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": calls}


def _turn(role: str, parts: Sequence[str | ImageInput]) -> dict[str, Any]:
    return {"role": role, "content": join_parts(filter(None, parts))}


def _texts(content: str | Sequence[_Block], name: str) -> list[str]:
    return [str(_part(block, path)) for block, path in _blocks(content, name, "text", "tool_reference")]


def _blocks(content: str | Sequence[_Block], name: str, *allowed: str) -> Iterator[tuple[Any, str]]:
    """Yields each block with its path in the request."""
    for index, block in enumerate([TextPart(type="text", text=content)] if isinstance(content, str) else content):
        path = f"{name}[{index}]"
        if block["type"] not in allowed:
            raise unsupported(f"{path}.type", f"A block of type {block['type']!r} in {name}")
        yield block, path
