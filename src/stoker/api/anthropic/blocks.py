"""A choice's deltas as a stream of content blocks, of which one is open at a time."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.api.anthropic.signatures import signature
from stoker.generation.frames import Delta

Event = dict[str, Any]

_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# A string's opening and its whole characters; then its end, or an escape that is cut or has yet to find its other half.
_STRING = re.compile(r""""(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+("|.*)""", re.DOTALL)


class BlockStream:
    def __init__(self, hide_thinking: bool) -> None:
        self._hide_thinking = hide_thinking
        self._index = -1
        self._open: str | None = None
        self._held = ""  # of the open block
        self._outline = ""  # the input sent so far with its strings emptied, so a long one is not read again and again

    def feed(self, delta: Delta) -> Iterator[Event]:
        if delta.reasoning:
            if self._open != "thinking":
                yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
            if self._hide_thinking:
                self._held += delta.reasoning
            else:
                yield self._more(delta.reasoning)
        if delta.text:
            if self._open != "text":
                yield from self._start({"type": "text", "text": ""})
            yield self._more(delta.text)
        for call in delta.tool_calls:
            if call.name is not None:
                yield from self._start({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            self._held += call.arguments
            # SDKs raise as soon as the input so far cannot become JSON, so a broken call ends where it broke.
            if self._held and _could_become_object(self._outline + self._held):
                yield self._more(self._held)
                self._outline, self._held = _STRING.sub(r'"\1', self._outline + self._held), ""

    def nothing(self) -> Iterator[Event]:
        """An empty delta."""
        if self._open is None:
            yield from self._start({"type": "text", "text": ""})
        yield self._more("")

    def close(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": signature(self._held)})
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open, self._outline, self._held = None, "", ""

    def _start(self, block: dict[str, Any]) -> Iterator[Event]:
        yield from self.close()
        self._open = block["type"]
        self._index += 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _more(self, text: str) -> Event:
        assert self._open
        kind, key = _DELTAS[self._open]
        return self._delta({"type": kind, key: text})

    def _delta(self, delta: dict[str, Any]) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _could_become_object(text: str) -> bool:
    """The padding makes an unfinished number, word or escape count as wrong until more has come."""
    try:
        msgspec.json.decode(text + " " * 12, type=dict)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error) and text.lstrip().startswith("{")
    return True
