"""One choice's bytes as the parts of deltas: reasoning, content up to a stop string, and tool calls."""

import secrets
import string
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from stoker.generation.frames import ToolCallDelta
from stoker.text.calls import Event
from stoker.text.history import PLAIN_ID
from stoker.text.parser import Expectation, ReplyParser
from stoker.text.stops import StopScanner
from stoker.text.utf8 import Utf8Stream

_ORDER = {"reasoning": 0, "text": 1, "call": 2, "arguments": 2}  # within one delta


class Splitter:
    def __init__(self, expected: Expectation, stops: Iterable[str]) -> None:
        self.parser = ReplyParser(expected)
        self.stops = StopScanner(stops)
        self.text = Utf8Stream()
        self.call_count = 0
        self._reasoning = Utf8Stream()
        self._arguments = Utf8Stream()
        self._used_ids = set(expected.used_ids)
        self._events: list[Event] = []

    def add(self, events: list[Event], *, armed: bool) -> None:
        """Stop strings apply to content only, and only when `armed`."""
        for event in events:
            if self.stops.match is not None:
                break
            if event.kind == "text":
                self._events.append(Event("text", self.stops.feed(event.data, armed=armed)))
            else:
                self._events += [Event("text", self.stops.flush()), event]

    def take(self, *, final: bool = False) -> list[dict[str, Any]]:
        """What has been added, as the fields of one or more deltas."""
        if final:
            self._events.append(Event("text", self.stops.flush()))
        events, self._events = [event for event in self._events if event.data], []
        parts: list[dict[str, Any]] = [{}]
        reached = 0
        for order, run in groupby(events, lambda event: _ORDER[event.kind]):
            if order < reached:
                parts.append({})
            reached = order
            if order == _ORDER["call"]:
                parts[-1]["tool_calls"] = self._calls(run)
                continue
            data = b"".join(event.data for event in run)
            if order == _ORDER["text"]:
                parts[-1] |= {"data": data, "text": self.text.feed(data)}
            else:
                parts[-1]["reasoning"] = self._reasoning.feed(data)
        if final:
            self._add_unfinished_characters(parts[-1])
        return parts

    def _add_unfinished_characters(self, part: dict[str, Any]) -> None:
        for name, stream in (("reasoning", self._reasoning), ("text", self.text)):
            part[name] = part.get(name, "") + stream.feed(b"", final=True)
        if rest := self._arguments.feed(b"", final=True):
            part.setdefault("tool_calls", []).append(ToolCallDelta(index=self.call_count - 1, arguments=rest))

    def _calls(self, events: Iterable[Event]) -> list[ToolCallDelta]:
        deltas = []
        for kind, run in groupby(events, lambda event: event.kind):
            if kind == "call":
                deltas += [self._open(call) for call in run]
            elif arguments := self._arguments.feed(b"".join(event.data for event in run)):
                deltas.append(ToolCallDelta(index=self.call_count - 1, arguments=arguments))
        return deltas

    def _open(self, call: Event) -> ToolCallDelta:
        # The model's own id, sent back, keeps the prompt the same as what it wrote.
        call_id = call.id.decode(errors="replace")
        while call_id in self._used_ids or not PLAIN_ID.fullmatch(call_id):
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._used_ids.add(call_id)
        self._arguments = Utf8Stream()
        self.call_count += 1
        return ToolCallDelta(index=self.call_count - 1, id=call_id, name=call.data.decode(errors="replace"))
