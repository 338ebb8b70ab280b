"""A conversation, reshaped so that its template keeps every message's text and place.

What a message becomes does not depend on later turns, so that the prompt keeps its prefix.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from stoker.text.capabilities import Message, TemplateCapabilities, with_reasoning

PLAIN_ID = re.compile(r"[a-zA-Z0-9]{9}")  # the strictest templates take no other
_INSTRUCTING = ("system", "developer")


def join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the results of its calls. Each gets its call's id, name and rank, by which templates pair."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        results = []
        if "tool_calls" in message:
            calls = [
                call | {"id": call["id"] or _plain_id(f"{index}.{rank}")}
                for rank, call in enumerate(message["tool_calls"])
            ]
            message = message | {"tool_calls": calls}
            while index < len(messages) and messages[index]["role"] == "tool":
                results.append(messages[index])
                index += 1
            results = _paired(calls, results)
        yield message, results


def _paired(calls: list[Message], results: list[Message]) -> list[Message]:
    """By id, then by name, then by order. Each kind goes first for all, so that a weaker match takes no one's call."""
    call_keys = [(call["id"], call["function"]["name"], None) for call in calls]
    result_keys = [(result.get("tool_call_id"), result.get("name"), None) for result in results]
    ranks: dict[int, int] = {}  # by result
    for kind in range(3):
        answered = set(ranks.values())
        waiting = defaultdict(list)
        for rank in reversed(range(len(calls))):
            if rank not in answered:
                waiting[call_keys[rank][kind]].append(rank)
        for index, keys in enumerate(result_keys):
            if index not in ranks and (candidates := waiting.get(keys[kind])):
                # A further result for an id belongs to that call too.
                ranks[index] = candidates.pop() if kind or len(candidates) > 1 else candidates[0]
    order = sorted((ranks.get(index, len(calls)), index) for index in range(len(results)))
    pairs = ((calls[min(rank, len(calls) - 1)], results[index]) for rank, index in order)
    return [result | {"tool_call_id": call["id"], "name": call["function"]["name"]} for call, result in pairs]


def native_calls(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """For a template that writes calls itself."""
    shaped = []
    for message, results in exchanges(messages):
        if not (calls := [_shaped_call(call, capabilities) for call in message.get("tool_calls", ())]):
            shaped.append(message)
            continue
        results = [result | {"tool_call_id": _shaped_id(result["tool_call_id"], capabilities)} for result in results]
        if len(calls) == 1 or capabilities.shows_parallel_calls:
            shaped += [message | {"tool_calls": calls}, *results]
            continue
        by_id = defaultdict(list)
        for result in results:
            by_id[result["tool_call_id"]].append(result)
        for call in calls:
            shaped += [message | {"tool_calls": [call]}, *by_id.pop(call["id"], ())]
            message = {"role": "assistant", "content": ""}
    return shaped


def _shaped_call(call: Message, capabilities: TemplateCapabilities) -> Message:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):  # they were broken
        arguments = arguments if capabilities.takes_text else {"arguments": arguments}
    elif not capabilities.takes_objects:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"id": _shaped_id(call["id"], capabilities), "function": call["function"] | {"arguments": arguments}}


def _shaped_id(given: str, capabilities: TemplateCapabilities) -> str:
    return given if PLAIN_ID.fullmatch(given) or capabilities.takes_any_id else _plain_id(given)


def _plain_id(seed: str) -> str:
    return hashlib.sha256(seed.encode()).hexdigest()[:9]


def placed_instructions(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """An instruction that the template would refuse, drop or move joins its neighbour instead."""
    leading = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
    placed: list[Message] = []
    waiting = ""  # for the next user or tool message
    if len(leading) > 1 and "system" not in capabilities.late_roles:
        messages = [leading[0] | {"content": join(*(one["content"] for one in leading))}, *messages[len(leading) :]]
    for index, message in enumerate(messages):
        role = message["role"]
        if role in _INSTRUCTING:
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
        return (
            role
            if role == "developer" and capabilities.shows_developer
            else "system"
            if capabilities.shows_system
            else None
        )
    return next((one for one in (role, "system") if one in capabilities.late_roles), None)


def alternating(messages: list[Message]) -> list[Message]:
    """For a template that wants an answer between any two user messages, and does not count calls as one."""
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


def replayed(message: Message, capabilities: TemplateCapabilities) -> Message:
    """With its reasoning where the template looks for it."""
    if thought := message.get("reasoning_content"):
        if "tool_calls" in message and message["content"] and not capabilities.reasons_beside_text:
            message, thought = message | {"content": ""}, join(thought, message["content"])
        message = with_reasoning(message, capabilities.reasoning_field, thought)
    if "tool_calls" in message and not message["content"]:
        return message | {"content": capabilities.no_content}
    return message
