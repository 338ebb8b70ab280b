"""Rewrites a conversation so that its template keeps every message's text and position.

A message's rewriting never depends on later turns, so each prompt extends the previous one.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, takewhile

from stoker.text import preambles
from stoker.text.capabilities import TemplateCapabilities
from stoker.text.template import SYSTEM_ROLES, Message

PLAIN_ID = re.compile(r"[a-zA-Z0-9]{9}")  # the strictest templates take no other


def join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def as_user(*results: Message) -> Message:
    texts = (f"<tool_response>{result['content']}</tool_response>" for result in results)
    return {"role": "user", "content": "\n".join(texts)}


def place_results_and_names(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Moves a result ahead of any messages between it and its call, and writes names that would be lost into the text.

    An assistant's name is not written, since the model would imitate it in its replies.
    """
    placed: list[Message] = []
    between: list[Message] = []  # the messages since the last assistant message, except for its results
    ids: set[str] = set()
    for message in messages:
        if message["role"] == "assistant":
            placed += [*between, message]
            between, ids = [], {call["id"] for call in message.get("tool_calls", ())}
        elif message["role"] != "tool":
            between.append(_named(message) if "name" in message and not capabilities.shows_names else message)
        elif ids and (not between or message.get("tool_call_id") in ids):
            placed.append(message)
        else:
            orphan = _named(message)
            between.append(orphan if capabilities.shows_orphan_results else as_user(orphan))
    return placed + between


def _named(message: Message) -> Message:
    if not (name := message.get("name")):
        return message
    return without(message, "name") | {"content": f"{name}: {message['content']}"}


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


def fit_roles(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Returns the conversation with only those roles, and that order of them, which the template renders."""
    messages = [as_user(one) if one["role"] == "tool" and not capabilities.shows_results else one for one in messages]
    messages = _with_first_user(_place_instructions(messages, capabilities), capabilities)
    if any("tool_calls" in message for message in messages) and not capabilities.shows_preambles:
        fmt = capabilities.call_format
        messages = messages if fmt and fmt.triggers else preambles.as_messages(messages)
    return _alternate_roles(messages) if len(messages) > 1 and capabilities.needs_alternation else messages


def _leading_instructions(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def _place_instructions(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Merges a system or developer message into its neighbour if the template would reject, drop or move it."""
    leading = _leading_instructions(messages)
    placed: list[Message] = []
    waiting: list[str] = []  # texts for the next user or tool message
    appended: dict[int, list[str]] = defaultdict(list)  # texts for a placed message, by its index
    if len(leading) > 1 and "system" not in capabilities.late_roles:
        messages = [leading[0] | {"content": join(*(one["content"] for one in leading))}, *messages[len(leading) :]]
    for index, message in enumerate(messages):
        role = message["role"]
        if role in SYSTEM_ROLES:
            if kept := _kept_role(role, index == 0, capabilities):
                placed.append(message | {"role": kept})
            elif placed and placed[-1]["role"] in ("user", "tool"):
                appended[len(placed) - 1].append(message["content"])
            elif message["content"]:
                waiting.append(message["content"])
            continue
        if waiting and role == "assistant":
            placed.append({"role": "user", "content": join(*waiting)})
        elif waiting:
            message = message | {"content": join(*waiting, message["content"])}
        placed.append(message)
        waiting = []
    for index, texts in appended.items():
        placed[index] = placed[index] | {"content": join(placed[index]["content"], *texts)}
    return [*placed, {"role": "user", "content": join(*waiting)}] if waiting else placed


def _kept_role(role: str, first: bool, capabilities: TemplateCapabilities) -> str | None:
    shown = capabilities.first_roles if first else capabilities.late_roles
    return next((one for one in (role, "system") if one in shown), None)


def _with_first_user(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Puts an empty user message first, for a template that needs one."""
    start = len(_leading_instructions(messages))
    roles = ["calls" if "tool_calls" in message else message["role"] for message in messages[start : start + 2]]
    if roles[:1] == ["user"] or (roles == ["assistant", "user"] and capabilities.takes_greeting):
        return messages
    if capabilities.needs_user:
        return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]
    return messages


def _alternate_roles(messages: list[Message]) -> list[Message]:
    """Puts an assistant's text between user messages. Templates that require this do not count calls."""
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: "calls" if "tool_calls" in message else message["role"]):
        last = turns[-1] if turns else {"role": ""}
        group = list(run)
        if role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            turns.append({"role": "assistant", "content": " "})
        elif role == "calls" and last["role"] == "assistant":
            group[0] = _merged([turns.pop(), group[0]])
        turns += group if role in ("calls", "tool") else [_merged(group)]
    return turns


def _merged(messages: list[Message]) -> Message:
    texts = {key: join(*(one.get(key, "") for one in messages)) for key in ("content", "reasoning_content")}
    merged = messages[-1] | {key: text for key, text in texts.items() if text}
    is_empty_reply = merged["role"] == "assistant" and not (merged["content"] or "tool_calls" in merged)
    return merged | {"content": " "} if is_empty_reply else merged  # one template refuses an empty reply


def place_reasoning(message: Message, capabilities: TemplateCapabilities, *, has_tools: bool) -> Message:
    """Moves a message's reasoning to the field that the template reads."""
    if message["role"] == "assistant" and (thought := message.get("reasoning_content")):
        message = capabilities.with_reasoning(message, capabilities.reasoning_field, thought, has_tools=has_tools)
    if "tool_calls" in message and not message["content"]:
        return message | {"content": capabilities.no_content}
    return message
