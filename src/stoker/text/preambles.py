"""Writes a preamble, the text before a message's calls, for a template that would drop or move it."""

import secrets
from collections.abc import Callable

from stoker.text.formats import CALL_FORMATS, CallFormat
from stoker.text.template import Message

# In harmony a preamble is a message of its own.
_MARKERS = {CALL_FORMATS["harmony"]: ("<|channel|>commentary<|message|>", "<|end|><|start|>assistant")}


def as_messages(messages: list[Message]) -> list[Message]:
    """Makes each preamble a message of its own, for formats in which no marker begins a call."""
    split = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            split.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        split.append(message)
    return split


def render_with_preambles(
    messages: list[Message],
    *,
    render: Callable[[list[Message]], str],
    fmt: CallFormat,
    separator: str,
    mark: Callable[[str], str],
) -> str:
    """Renders the messages without their preambles, and then inserts each before its calls.

    To find that place in the rendered text, the first call's name gets a temporary tag.
    """
    secret = secrets.token_hex(12)
    preambles: dict[str, str] = {}
    tagged = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": f"{secret}{index}{secret}{first['function']['name']}"}
            preambles[str(index)] = message["content"]
            message = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
        tagged.append(message)

    pieces = render(tagged).split(secret)
    texts = pieces[::2]
    opening, closing = map(mark, _MARKERS.get(fmt, ("", separator)))
    for number, tag in enumerate(pieces[1::2]):
        # A template may repeat the name in the call's result.
        if (preamble := preambles.pop(tag, "")) and (start := _call_start(texts[number], fmt, mark)) >= 0:
            texts[number] = texts[number][:start] + opening + preamble + closing + texts[number][start:]
    return "".join(texts)


def _call_start(text: str, fmt: CallFormat, mark: Callable[[str], str]) -> int:
    """`text` ends before a call's name. Returns where in it that call's opening marker is, or -1."""
    start = max(text.rfind(mark(trigger)) for trigger in fmt.triggers)
    header = fmt.headers[0]
    # One template writes the marker that begins the calls only in the first round.
    return text.rfind(mark(str(header[0]))) if start < 0 and header else start
