"""POST /api/chat"""

from typing import Any

from msgspec import Struct

from stoker.api.dialect import take
from stoker.api.ollama.exchange import OllamaExchange
from stoker.api.ollama.images import with_images
from stoker.api.ollama.options import take_think
from stoker.checks import checked
from stoker.generation.request.chat import check_chat
from stoker.generation.request.types import Chat


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[Any] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class ChatExchange(OllamaExchange):
    def _take_prompt(self, fields: dict[str, Any]) -> Chat | None:
        messages = take(fields, "messages", list[dict[str, Any]]) or []
        turns = [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]
        tools, thinking = fields.pop("tools", None), take_think(fields)
        if not turns:
            return None
        continues = turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]
        return check_chat(turns, **thinking | {"tools": tools, "continue_final_message": continues})

    def _output(self, text: str, reasoning: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        extras = {key: value for key, value in (("thinking", reasoning), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **extras}}


def _turn(given: dict[str, Any], name: str) -> dict[str, Any]:
    message: _Message = checked(given, _Message, name)
    return {
        "role": message.role.lower(),
        "content": with_images(message.content or "", message.images, f"{name}.images"),
        "reasoning_content": message.thinking,
        "tool_calls": message.tool_calls,
        "name": message.tool_name,
        "tool_call_id": message.tool_call_id,
    }
