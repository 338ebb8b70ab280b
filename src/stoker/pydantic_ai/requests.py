"""Converts pydantic-ai's messages and settings to the arguments of `Model.chat`."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from pydantic_ai import messages as parts
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ModelSettings, ToolOrOutput

Message = dict[str, Any]

_SAME_NAME = (
    "max_tokens", "temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "logit_bias",
    "parallel_tool_calls",
)  # fmt: skip


def chat_messages(history: Sequence[parts.ModelMessage], instructions: Sequence[str]) -> list[Message]:
    """Merges `instructions` with the leading system messages."""
    messages = [one for turn in history for one in _turn(turn)]
    start = next((index for index, one in enumerate(messages) if one["role"] != "system"), len(messages))
    opening = "\n\n".join([*(one["content"] for one in messages[:start]), *instructions])
    return [{"role": "system", "content": opening}] * bool(opening) + messages[start:]


def chat_keywords(settings: ModelSettings, parameters: ModelRequestParameters) -> dict[str, Any]:
    """`extra_body` holds any further keywords."""
    keywords = {name: settings.get(name) for name in _SAME_NAME} | {"stop": settings.get("stop_sequences")}
    if (thinking := parameters.thinking) is not None:
        keywords["thinking" if isinstance(thinking, bool) else "reasoning_effort"] = thinking
    if parameters.output_mode in ("native", "prompted") and (output := parameters.output_object):
        keywords["response_format"] = {"type": "json_schema", "schema": output.json_schema, "strict": output.strict}
    return keywords | _tools(settings, parameters) | cast(dict[str, Any], settings.get("extra_body") or {})


def _tools(settings: ModelSettings, parameters: ModelRequestParameters) -> dict[str, Any]:
    choice, offered = settings.get("tool_choice"), parameters.declared_tool_defs
    allowed = set(offered)
    required = choice == "required" or not parameters.allow_text_output
    if choice in ("none", []) or isinstance(choice, ToolOrOutput):
        allowed = {tool.name for tool in parameters.output_tools} | set(getattr(choice, "function_tools", ()))
    elif isinstance(choice, list):
        allowed, required = set(choice), True
    signatures = [
        {"name": name, "description": one.description, "parameters": one.parameters_json_schema, "strict": one.strict}
        for name, one in offered.items()
        if name in allowed
    ]
    tools = [{"type": "function", "function": {k: v for k, v in one.items() if v is not None}} for one in signatures]
    return {"tools": tools, "tool_choice": "required" if required else "auto"}


def _turn(turn: parts.ModelMessage) -> Iterator[Message]:
    if isinstance(turn, parts.ModelResponse):
        calls = [
            {"id": call.tool_call_id, "function": {"name": call.tool_name, "arguments": call.args_as_json_str()}}
            for call in turn.tool_calls
        ]
        yield {"role": "assistant", "content": turn.text, "reasoning_content": turn.thinking, "tool_calls": calls}
        return
    files: list[parts.UserContent] = []
    for part in turn.parts:
        if isinstance(part, parts.SystemPromptPart):
            yield {"role": "system", "content": part.content}
        elif isinstance(part, parts.UserPromptPart):
            yield _user(part.content)
        elif isinstance(part, parts.ToolReturnPart):
            text, shown = part.model_response_str_and_user_content()
            files += shown
            yield {"role": "tool", "tool_call_id": part.tool_call_id, "content": text}
        else:
            raise UserError(f"Stoker cannot read a message part of the kind {part.part_kind}")
    if files:
        yield _user(files)


def _user(content: str | Sequence[parts.UserContent]) -> Message:
    items = [content] if isinstance(content, str) else content
    return {"role": "user", "content": [_content(item) for item in items if not isinstance(item, parts.CachePoint)]}


def _content(item: parts.UserContent) -> dict[str, Any]:
    if isinstance(item, str | parts.TextContent):
        return {"type": "text", "text": item if isinstance(item, str) else item.content}
    if isinstance(item, parts.BinaryContent) and item.is_image:
        return {"type": "image_url", "image_url": {"url": item.data_uri}}
    if isinstance(item, parts.ImageUrl):
        return {"type": "image_url", "image_url": {"url": item.url}}
    raise UserError(f"Stoker takes text and images, and cannot read a {type(item).__name__}")
