"""Warns when the prompt lacks text that the client sent."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable

from stoker.request_warnings import warn
from stoker.text.template import Message

REASONING = "the reasoning of earlier replies"
ASSISTANT_NAMES = "the names of assistant messages"


def warn_omitted(kind: str, param: str = "messages") -> None:
    warn("omitted_content", param, f"The model's chat template leaves out {kind}")


def check_prompt(prompt: str, messages: list[Message], tools: list[Message], parts: Callable[[str], list[str]]) -> None:
    """Warns once for each kind of text that is missing. `parts` returns the parts of a text that must appear."""
    kinds = defaultdict(list)
    for message in messages:
        kinds[f"text of {message['role']} messages"].append(message["content"])
        kinds[REASONING].append(message.get("reasoning_content", ""))
        kinds["earlier tool calls"] += (call["function"]["name"] for call in message.get("tool_calls", ()))
    for kind, texts in kinds.items():
        if not _contains(prompt, (part for text in texts for part in parts(text))):
            warn_omitted(kind)
    for key in ("name", "description"):
        if not _contains(prompt, (tool["function"].get(key, "") for tool in tools)):
            warn_omitted(f"the {key}s of tools", "tools")


def _contains(prompt: str, texts: Iterable[str]) -> bool:
    """Whether the prompt has the texts in order, plain or as JSON. At most two searches fail, so it is linear."""
    position = 0
    escaped = False
    for text in map(str.strip, texts):
        if not escaped:
            found = prompt.find(text, position)
            escaped = found < 0
        if escaped:
            text = json.dumps(text, ensure_ascii=False)[1:-1]
            found = prompt.find(text, position)
        if found < 0:
            return False
        position = found + len(text)
    return True
