"""Tools that an agent loads during a session.

A template lists its tools at the start of the prompt, so a new one would invalidate the whole cached prefix. A deferred
tool is instead defined in the message that loads it.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any

from msgspec.structs import replace

from stoker.checks import MAX_COUNTED_LENGTH, require_at_most
from stoker.generation.request.types import Chat
from stoker.images.input import Parts
from stoker.request_warnings import warn

_LEAD = "This tool can now be called: "


class Definitions:
    """Writes one request's definitions, and limits their length, since short references can repeat a long one."""

    def __init__(self, functions: Mapping[str, Mapping[str, Any]], param: str) -> None:
        self._functions = functions
        self._param = param
        self._length = 0

    def write(self, name: str) -> str:
        """Returns one line for the message that loads the tool. An unknown name stands for itself."""
        line = _definition(self._functions[name]) if name in self._functions else name
        self._length += len(line)
        require_at_most(self._length, MAX_COUNTED_LENGTH, self._param, "characters in the definitions of loaded tools")
        return line


def _definition(function: Mapping[str, Any]) -> str:
    fields = {key: function[key] for key in ("name", "description", "parameters") if key in function}
    return _LEAD + json.dumps(fields, ensure_ascii=False)


def defer_tools(chat: Chat, names: Collection[str], stored: Iterable[Mapping[str, Any]] = ()) -> Chat:
    """Leaves the named tools out of the template's list. `stored` are the messages that precede the chat's own."""
    offered = [tool["function"]["name"] for tool in chat.tools or ()]
    deferred = [name for name in offered if name in names and name != chat.named_tool]
    # Without any listed tool, the template would not explain how to write a call.
    if len(deferred) in (0, len(offered)):
        return chat
    chat = replace(chat, deferred_tools=deferred)
    if hidden := list_tools_defined_in(chat, chain(stored, chat.messages)).deferred_tools:
        listed = ", ".join(hidden[:8]) + ", ..." * (len(hidden) > 8)
        warn("omitted_content", "tools", f"The model does not see these deferred tools until they are loaded: {listed}")
    return chat


def list_tools_defined_in(chat: Chat, messages: Iterable[Mapping[str, Any]]) -> Chat:
    """Returns the chat with only those tools still deferred that none of the messages defines."""
    if not chat.deferred_tools:
        return chat
    contents = (message["content"] for message in messages)
    texts = (part for one in contents for part in (one if isinstance(one, Parts) else [one]) if isinstance(part, str))
    lines = {line for text in texts if _LEAD in text for line in text.split("\n")}
    functions = {tool["function"]["name"]: tool["function"] for tool in chat.tools or ()}
    deferred = [name for name in chat.deferred_tools if _definition(functions[name]) not in lines]
    return replace(chat, deferred_tools=deferred)
