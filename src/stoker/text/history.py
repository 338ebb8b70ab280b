"""Rewrites a conversation so that its template keeps every message's text and position.

A message's rewriting never depends on later turns, so each prompt extends the previous one.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from stoker.text.capabilities import TemplateCapabilities, with_reasoning
from stoker.text.template import Message

PLAIN_ID = re.compile(r"[a-zA-Z0-9]{9}")  # the strictest templates take no other
_SYSTEM_ROLES = ("system", "developer")


def join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yields each message with its tool results, which get the order, ids and names of their calls."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        results = []
        if "tool_calls" in message:
            calls = [
                call | {"id": call["id"] or _plain_id(f"{index}.{number}")}
                for number, call in enumerate(message["tool_calls"])
            ]
            message = message | {"tool_calls": calls}
            while index < len(messages) and messages[index]["role"] == "tool":
                results.append(messages[index])
                index += 1
            results = _paired(calls, results)
        yield message, results


def _paired(calls: list[Message], results: list[Message]) -> list[Message]:
    """Matches by id, then name, then order. Each pass covers all results, so a weaker match never wins a call."""
    call_keys = [(call["id"], call["function"]["name"], None) for call in calls]
    result_keys = [(result.get("tool_call_id"), result.get("name"), None) for result in results]
    matches: dict[int, int] = {}  # result index to call index
    for kind in range(3):  # id, name, order
        answered = set(matches.values())
        waiting = defaultdict(list)
        for call_index in reversed(range(len(calls))):
            if call_index not in answered:
                waiting[call_keys[call_index][kind]].append(call_index)
        for index, keys in enumerate(result_keys):
            if index not in matches and (candidates := waiting.get(keys[kind])):
                # A further result for an id belongs to that call too.
                matches[index] = candidates.pop() if kind or len(candidates) > 1 else candidates[0]
    order = sorted((matches.get(index, len(calls)), index) for index in range(len(results)))
    pairs = ((calls[min(call_index, len(calls) - 1)], results[index]) for call_index, index in order)
    return [result | {"tool_call_id": call["id"], "name": call["function"]["name"]} for call, result in pairs]


def native_calls(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Adapts calls and results for a template that renders calls itself."""
    adapted = []
    for message, results in with_results(messages):
        if not (calls := [_adapt_call(call, capabilities) for call in message.get("tool_calls", ())]):
            adapted.append(message)
            continue
        results = [result | {"tool_call_id": _adapt_id(result["tool_call_id"], capabilities)} for result in results]
        if len(calls) == 1 or capabilities.shows_parallel_calls:
            adapted += [message | {"tool_calls": calls}, *results]
            continue
        by_id = defaultdict(list)
        for result in results:
            by_id[result["tool_call_id"]].append(result)
        for call in calls:
            adapted += [message | {"tool_calls": [call]}, *by_id.pop(call["id"], ())]
            message = {"role": "assistant", "content": ""}
    return adapted


def _adapt_call(call: Message, capabilities: TemplateCapabilities) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):  # they were not valid JSON
        arguments = arguments if capabilities.takes_string_args else {"arguments": arguments}
    elif not capabilities.takes_object_args:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"id": _adapt_id(call["id"], capabilities), "function": call["function"] | {"arguments": arguments}}


def _adapt_id(given: str, capabilities: TemplateCapabilities) -> str:
    return given if PLAIN_ID.fullmatch(given) or capabilities.takes_any_id else _plain_id(given)


def _plain_id(seed: str) -> str:
    return hashlib.sha256(seed.encode()).hexdigest()[:9]


def place_instructions(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Merges a system or developer message into its neighbour if the template would reject, drop or move it."""
    leading = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    placed: list[Message] = []
    waiting = ""  # for the next user or tool message
    if len(leading) > 1 and "system" not in capabilities.late_roles:
        messages = [leading[0] | {"content": join(*(one["content"] for one in leading))}, *messages[len(leading) :]]
    for index, message in enumerate(messages):
        role = message["role"]
        if role in _SYSTEM_ROLES:
            if kept := _kept_role(role, index == 0, capabilities):
                placed.append(message | {"role": kept})
            elif placed and placed[-1]["role"] in ("user", "tool"):
                placed[-1] = placed[-1] | {"content": join(placed[-1]["content"], message["content"])}
            else:
                waiting = join(waiting, message["content"])
            continue
        if waiting and role == "assistant":
            placed.append({"role": "user", "content": waiting})
        elif waiting:
            message = message | {"content": join(waiting, message["content"])}
        placed.append(message)
        waiting = ""
    return [*placed, {"role": "user", "content": waiting}] if waiting else placed


def _kept_role(role: str, first: bool, capabilities: TemplateCapabilities) -> str | None:
    if first:
        if role == "developer" and capabilities.shows_developer:
            return role
        return "system" if capabilities.shows_system else None
    return next((one for one in (role, "system") if one in capabilities.late_roles), None)


def alternate_roles(messages: list[Message]) -> list[Message]:
    """Puts an assistant's text between user messages. Templates that require this do not count calls."""
    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else {"role": ""}
        if last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            turns[-1] = last | message | {"content": join(last["content"], message["content"])}
            continue
        if (last["role"], message["role"]) == ("tool", "user"):
            turns.append({"role": "assistant", "content": " "})
        turns.append(message)
    return turns


def place_reasoning(message: Message, capabilities: TemplateCapabilities) -> Message:
    """Moves a message's reasoning to the field that the template reads."""
    if thought := message.get("reasoning_content"):
        if "tool_calls" in message and message["content"] and not capabilities.reasons_with_text:
            thought = join(thought, message["content"])
            message = message | {"content": ""}
        message = with_reasoning(message, capabilities.reasoning_field, thought)
    if "tool_calls" in message and not message["content"]:
        return message | {"content": capabilities.no_content}
    return message
