"""Tool calling for templates that ignore tools, by default in the format that SmolLM2 was trained on."""

import json
from collections.abc import Callable

from stoker.text.formats import CALL_FORMATS, CallFormat, Envelope, Filler, Keywords, Quoted, Tags
from stoker.text.history import as_user, join, with_results, without
from stoker.text.template import SYSTEM_ROLES, Message

FORMAT = CALL_FORMATS["smollm2"]
Mark = Callable[[str], str]

_INSTRUCTION = """You are an expert in composing functions. You are given a question and a set of possible functions. \
Call one or more of them when they help. Once you have their results, or if none is needed, answer in plain text.

You have access to the following tools:
<tools>{tools}</tools>

Write calls in exactly this format:
{example}"""
# Without this, SmolLM2 repeats the call or imitates the result.
_AFTER_RESULTS = "Now tell me the answer in a plain sentence, unless you need another tool first."
_EXAMPLE = {"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}}


def can_describe(fmt: CallFormat) -> bool:
    parts = fmt.headers[0]
    return not isinstance(fmt.arguments, Tags | Quoted) and not any(isinstance(part, Filler) for part in parts)


def with_instruction(messages: list[Message], tools: list[Message], fmt: CallFormat, mark: Mark) -> list[Message]:
    text = _INSTRUCTION.format(tools=json.dumps(tools, ensure_ascii=False), example=_write(fmt, [_EXAMPLE], mark))
    if messages and messages[0]["role"] in SYSTEM_ROLES:
        return [messages[0] | {"content": join(messages[0]["content"], text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def calls_as_text(messages: list[Message], described: CallFormat | None, mark: Mark) -> list[Message]:
    """Writes calls into the content, in the `described` format. Without one, results also become user messages."""
    plain = []
    for message, results in with_results(messages):
        if calls := message.get("tool_calls"):
            written = _write(described or FORMAT, [call["function"] for call in calls], mark)
            text = "\n".join(filter(None, (message["content"], written)))
            message = without(message, "tool_calls") | {"content": text}
        if results and not described:
            results = [{"role": "user", "content": f"{as_user(*results)['content']}\n{_AFTER_RESULTS}"}]
        plain += [message, *results]
    return plain


def _write(fmt: CallFormat, functions: list[Message], mark: Mark) -> str:
    """Only the format's own markers are marked as control tokens."""
    calls = []
    for function in functions:
        name, body = function["name"], function["arguments"]
        if isinstance(fmt.arguments, Keywords) and isinstance(body, dict):
            body = ", ".join(f"{key}={_literal(value)}" for key, value in body.items())
        body = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)
        if isinstance(fmt.arguments, Envelope):
            body = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{fmt.arguments.key}": {body}}}'
        head = "".join(mark(part) if isinstance(part, str) else name for part in fmt.headers[0])
        calls.append(head + body + mark(fmt.tail))
    return mark(fmt.start) + fmt.separator.join(calls) + mark(fmt.end)


def _literal(value: object) -> str:
    return str(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
