"""Anthropic's request body, and its conversion to a chat."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

from msgspec import Meta, Struct

from stoker.api.body import CheckedLater, DefaultType, GenerationBody, ModelBody, Name, Whole, select
from stoker.api.peer_fields import PEER_FIELDS
from stoker.api.replies import rename_fields
from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.request.chat import (
    TextPart,
    check_chat,
    check_content,
    text_reader,
    unreadable_part,
    unsupported_part,
)
from stoker.generation.request.deferred_tools import Definitions, defer_tools
from stoker.generation.request.types import Chat, Constraint, Effort, Sampling, TokenLimit, Truncation, check_sampling
from stoker.images.input import Base64, ImageInput, join_parts
from stoker.protocol.sampling import SAMPLER_FIELDS, SamplerFields
from stoker.request_warnings import warn, warn_ignored, warn_unread_keys
from stoker.text.capabilities import thinking_switches

IGNORED = {"metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics", "fallbacks"}
UNSUPPORTED: dict[str, Any] = {
    **PEER_FIELDS,
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("container", "compaction", "thread", "session"), ()),
}
# Claude Code starts its system prompt with this line. It differs between requests, so it would prevent cache hits.
_BILLING_HEADER = "x-anthropic-billing-header:"
_PLACEHOLDER_TOOL = "DeferredToolPlaceholder"  # Claude Code sends this deferred tool, and never loads it.
_SIGNATURE_PREFIX = "stoker:"
_CUSTOM_BY_DEFAULT = DefaultType(lambda tool: "custom" if tool.get("type") is None else str(tool["type"]))


class Base64Source(Struct, tag="base64"):
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class FileSource(Struct, tag="file"):
    """An uploaded file, which Stoker cannot have."""


class ImageBlock(TypedDict):
    type: Literal["image"]
    source: Base64Source | UrlSource | FileSource


class ToolReferenceBlock(TypedDict):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: NotRequired[str]


class RedactedThinkingBlock(TypedDict):
    type: Literal["redacted_thinking"]


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class DocumentBlock(TypedDict):
    type: Literal["document"]
    source: dict[str, Any]  # Only text can be read.


class OtherBlock(TypedDict):
    type: str


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[str | list[TextPart | ImageBlock | ToolReferenceBlock | OtherBlock]]
    is_error: NotRequired[bool]


_Block = (
    TextPart | ImageBlock | ToolReferenceBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock
    | DocumentBlock
)  # fmt: skip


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
    tools = [tool for tool in body.get("tools", []) if tool["name"] != _PLACEHOLDER_TOOL]
    functions = [_function(tool) for tool in tools]
    deferred = {one["name"]: one for tool, one in zip(tools, functions, strict=True) if tool.get("defer_loading")}
    turns = _read_history(body, Definitions(deferred, "messages"))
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


def _read_history(body: CountTokensBody, deferred: Definitions) -> list[dict[str, Any]]:
    texts = _texts(body.get("system", []), "system", deferred)
    texts = [text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text for text in texts]
    turns = [_turn("system", texts)] if any(texts) else []

    last_user = max((index for index, message in enumerate(body["messages"]) if message["role"] == "user"), default=0)
    for index, message in enumerate(body["messages"]):
        name = f"messages[{index}].content"
        content = message.get("content")
        if message["role"] == "system":
            if content and not (message.get("clear_at") == "next_user_message" and index < last_user):
                turns.append(_turn("system", _texts(content, name, deferred)))
        elif content is None:
            raise RequestError(f"{name} is required", param=name)
        elif message["role"] == "user":
            turns += _user_turns(content, name, deferred)
        else:
            turns.append(_assistant_turn(content, name))
    return turns


def _user_turns(content: str | list[_Block], name: str, deferred: Definitions) -> list[dict[str, Any]]:
    """Puts tool results first, because templates expect them right after their calls."""
    turns = []
    parts = []
    for block, path in _blocks(content, name):
        if block["type"] == "tool_result":
            turns.append(_result_turn(block, path, deferred))
        else:
            parts.append(_part(block, path, "user", deferred))
    return [*turns, _turn("user", parts)] if parts or not turns else turns


def _result_turn(block: ToolResultBlock, name: str, deferred: Definitions) -> dict[str, Any]:
    blocks = _blocks(block.get("content", []), f"{name}.content")
    parts = list(filter(None, (_part(inner, path, "tool", deferred) for inner, path in blocks)))
    if block.get("is_error"):  # Templates have no flag for errors.
        opening = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {opening}")
    return _turn("tool", parts) | {"tool_call_id": block["tool_use_id"]}


def _part(block: Any, name: str, role: str, deferred: Definitions) -> str | ImageInput:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "source": Base64Source() | UrlSource() as source} if role != "system":
            return ImageInput(Base64(source.data) if isinstance(source, Base64Source) else source.url, name)
        case {"type": "document", "source": {"type": "text", "data": text} | {"type": "content", "content": text}}:
            return _labelled_text(block, ("title", "context"), text, name, role)
        case {"type": "search_result", "content": text}:
            return _labelled_text(block, ("title", "source"), text, name, role)
        case {"type": "tool_reference", "tool_name": str(tool)}:
            return deferred.write(tool)
    return unreadable_part(block["type"], name, role)


def _labelled_text(block: Any, labels: tuple[str, ...], content: Any, name: str, role: str) -> str:
    """Returns the block's labels and its content, a line each."""
    parts = check_content(content, name, {"text": text_reader("text")}, role)
    return "\n".join(str(one) for one in (*map(block.get, labels), parts) if one)


def _assistant_turn(content: str | list[_Block], name: str) -> dict[str, Any]:
    texts = []
    thoughts = []
    calls = []
    for block, path in _blocks(content, name):
        if block["type"] == "text":
            texts.append(block["text"])
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"] or _hidden_thinking(block.get("signature", "")))
        elif block["type"] == "tool_use":
            calls.append({"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}})
        elif block["type"] == "redacted_thinking":
            warn("omitted_content", "messages", "Redacted thinking was left out, because only Anthropic can read it")
        else:
            raise unsupported_part(block["type"], path)
    return _turn("assistant", texts) | {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": calls}


def _turn(role: str, parts: Sequence[str | ImageInput]) -> dict[str, Any]:
    return {"role": role, "content": join_parts(filter(None, parts))}


def _texts(content: str | Sequence[_Block], name: str, deferred: Definitions) -> list[str]:
    return [str(_part(block, path, "system", deferred)) for block, path in _blocks(content, name)]


def _blocks(content: str | Sequence[_Block | OtherBlock], name: str) -> Iterator[tuple[Any, str]]:
    """Yields each block with its path in the request."""
    for index, block in enumerate([TextPart(type="text", text=content)] if isinstance(content, str) else content):
        yield block, f"{name}[{index}]"
