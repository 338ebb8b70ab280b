"""Anthropic's content blocks, and their conversion to chat messages."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NotRequired, Required, TypedDict

from msgspec import Struct

from stoker.errors import RequestError
from stoker.generation.request.content import TextPart, check_content, text_reader, unreadable_part, unsupported_part
from stoker.generation.request.deferred_tools import Definitions
from stoker.images.input import Base64, ImageInput, join_parts
from stoker.request_warnings import warn

# Claude Code starts its system prompt with this line. It differs between requests, so it would prevent cache hits.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE_PREFIX = "stoker:"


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


def read_history(
    system: str | Sequence[_Block], messages: list[AnthropicMessage], deferred: Definitions
) -> list[dict[str, Any]]:
    texts = _texts(system, "system", deferred)
    texts = [text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text for text in texts]
    turns = [_turn("system", texts)] if any(texts) else []

    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    for index, message in enumerate(messages):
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
