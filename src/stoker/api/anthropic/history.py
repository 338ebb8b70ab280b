"""Anthropic's content blocks as the messages that templates read."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker.api.anthropic.signatures import hidden_thinking
from stoker.checks import checked, unsupported
from stoker.images.input import Base64, ImageInput, join_parts

# Claude Code opens its system prompt with this line. It differs between requests, which would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"

_Content = str | list[dict[str, Any]]


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: _Content | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


class _Text(Struct, tag="text"):
    text: str


class _Base64Source(Struct, tag="base64"):
    data: str


class _UrlSource(Struct, tag="url"):
    url: str


class _Image(Struct, tag="image"):
    source: _Base64Source | _UrlSource


class _ToolReference(Struct, tag="tool_reference"):
    tool_name: str


class _Thinking(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """Only the model that wrote it could read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: _Content | None = None
    is_error: bool | None = None


def read_history(system: Any, messages: Any) -> list[dict[str, Any]]:
    """System messages among `messages` keep their place."""
    texts = _texts(checked(system, _Content | None, "system") or [], "system")
    texts = [text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text for text in texts]
    turns = [_turn("system", texts)] if any(texts) else []

    given = checked(messages, Annotated[list[_Message], Meta(min_length=1)], "messages")
    last_user = max((index for index, message in enumerate(given) if message.role == "user"), default=0)
    for index, message in enumerate(given):
        name = f"messages[{index}].content"
        if message.role != "system":
            read = _user_turns if message.role == "user" else _assistant_turns
            turns += read(checked(None, _Content, name) if message.content is None else message.content, name)
        elif message.content and not (message.clear_at == "next_user_message" and index < last_user):
            turns.append(_turn("system", _texts(message.content, name)))
    return turns


def _user_turns(content: _Content, name: str) -> list[dict[str, Any]]:
    """Results come first, since templates expect them right after their calls."""
    turns, parts = [], []
    for block, path in _blocks(content, name, _Text, _Image, _ToolResult):
        if isinstance(block, _ToolResult):
            turns.append(_result(block, path))
        else:
            parts.append(_part(block, path))
    return [*turns, _turn("user", parts)] if parts or not turns else turns


def _result(block: _ToolResult, name: str) -> dict[str, Any]:
    blocks = _blocks(block.content or [], f"{name}.content", _Text, _Image, _ToolReference)
    parts = [part for inner, path in blocks if (part := _part(inner, path))]
    if block.is_error:  # templates have no flag for it
        opening = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {opening}")
    return _turn("tool", parts) | {"tool_call_id": block.tool_use_id}


def _part(block: _Text | _ToolReference | _Image, name: str) -> str | ImageInput:
    if isinstance(block, _Image):
        return ImageInput(
            Base64(block.source.data) if isinstance(block.source, _Base64Source) else block.source.url, name
        )
    return block.text if isinstance(block, _Text) else block.tool_name


def _assistant_turns(content: _Content, name: str) -> list[dict[str, Any]]:
    texts, thoughts, calls = [], [], []
    for block, _path in _blocks(content, name, _Text, _Thinking, _RedactedThinking, _ToolUse):
        if isinstance(block, _Text):
            texts.append(block.text)
        elif isinstance(block, _Thinking):
            thoughts.append(block.thinking or hidden_thinking(block.signature or ""))
        elif isinstance(block, _ToolUse):
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
    return [_turn("assistant", texts) | {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": calls}]


def _turn(role: str, parts: Sequence[str | ImageInput]) -> dict[str, Any]:
    return {"role": role, "content": join_parts(filter(None, parts))}


def _texts(content: _Content, name: str) -> list[str]:
    blocks = _blocks(content, name, _Text, _ToolReference)
    return [block.text if isinstance(block, _Text) else block.tool_name for block, _path in blocks]


def _blocks(content: _Content, name: str, *kinds: type[Struct]) -> Iterator[tuple[Any, str]]:
    """Each block with its path in the request."""
    by_type = {kind.__struct_config__.tag: kind for kind in kinds}
    for index, block in enumerate([{"type": "text", "text": content}] if isinstance(content, str) else content):
        path = f"{name}[{index}]"
        if (kind := checked(block.get("type"), str, f"{path}.type")) not in by_type:
            raise unsupported(f"{path}.type", f"A block of type {kind!r} in {name}")
        yield checked(block, by_type[kind], path), path
