"""A reply, split into reasoning, content and tool calls as it is written."""

import re
from typing import Literal

from msgspec import Struct

from stoker.text.calls import CallReader, Event
from stoker.text.formats import CallFormat, ReasoningFormat
from stoker.text.reader import CONTROL, Reader, Reading
from stoker.text.schemas import Tool

_NEWLINES = re.compile(rb"\n*")


class ParserConfig(Struct, frozen=True, kw_only=True):
    """What can follow one prompt."""

    reasoning: ReasoningFormat | None = None
    start: Literal["before", "inside", "after"] = "before"  # where the prompt ends, relative to the reasoning
    midway: bool = False  # the prompt ends in reasoning or content that the client began
    gap: str = ""  # the template's whitespace after reasoning
    calls: CallFormat | None = None  # None if no tool may be called
    tools: dict[str, Tool] = {}
    lead: str = ""  # the template's newlines between content and calls
    constrained: bool = False  # content follows a grammar, so nothing in it is framing or a call
    controls: frozenset[str] = frozenset()  # the parts of markers that are control tokens
    used_ids: frozenset[str] = frozenset()  # by earlier calls of the conversation


class ReplyParser:
    """Takes time linear in the text, and gives the same events, once joined, however the text is cut."""

    def __init__(self, expected: ParserConfig) -> None:
        self._expected = expected
        self._reader = Reader(expected.controls)
        self._triggers = expected.calls.triggers if expected.calls else ()
        self._events: list[Event] = []
        self._newlines = 0  # held back, since they are framing if a marker follows
        self._has_text = expected.midway and expected.start == "after"
        self._cut = False
        self.is_reasoning = expected.start == "inside"
        self._progress = self._reply()

    def feed(self, data: bytes) -> list[Event]:
        # Either byte is invalid, and reads as U+FFFD.
        return self._run(data.replace(CONTROL, b"\xfe") if self._expected.controls else data)

    def feed_control(self, text: bytes) -> list[Event]:
        """One that is part of no marker stays hidden."""
        return self._run(CONTROL + text) if text.decode() in self._expected.controls else []

    def finish(self, *, cut: bool = False) -> list[Event]:
        """`cut` says that the model did not end the reply itself."""
        self._reader.ended, self._cut = True, cut
        return self._run(b"")

    def _run(self, data: bytes) -> list[Event]:
        self._reader.data += data
        next(self._progress, None)
        events, self._events = self._events, []
        if self._expected.controls:
            return [event._replace(data=event.data.replace(CONTROL, b"")) for event in events]
        return events

    def _reply(self) -> Reading[None]:
        reader, expected, form = self._reader, self._expected, self._expected.reasoning
        if form and expected.start == "inside":
            yield from self._think(form, expected.midway)
        elif form and expected.start == "before" and (yield from reader.accept(form.open)):
            yield from self._think(form)
        elif form and expected.start == "after" and not (expected.midway or expected.constrained):
            yield from reader.span(_NEWLINES)
        if expected.calls and (expected.constrained or not (self._triggers or self._has_text)):
            yield from self._calls(expected.calls)
        if form:
            yield from reader.take(form.answer)
        yield from self._content()

    def _content(self) -> Reading[None]:
        reader, expected, form = self._reader, self._expected, self._expected.reasoning
        ignored = form.ignored if form else ()
        reopening = (form.open,) if form and form.recurs else ()
        markers = () if expected.constrained else (*ignored, *reopening, *self._triggers)
        while (yield from reader.until(markers, self._text)):
            start = reader.position
            if (yield from reader.take(*ignored)):
                continue
            if form and (yield from reader.take(*reopening)):
                self._release("text")
                yield from self._think(form)
            elif expected.calls and not (yield from self._calls(expected.calls)) and reader.position == start:
                yield from reader.take(*self._triggers)
                self._text(reader.since(start))
        self._release("text")

    def _calls(self, form: CallFormat) -> Reading[bool]:
        """What only looked like a call is content."""
        start = self._reader.position
        if found := (yield from CallReader(self._reader, form, self._expected.tools, self._call_event).read()):
            yield from self._reader.skip_space()
        else:
            self._text(self._reader.since(start))
        return found

    def _think(self, form: ReasoningFormat, midway: bool = False) -> Reading[None]:
        reader, expected = self._reader, self._expected
        self.is_reasoning = True
        if not midway:
            yield from reader.span(_NEWLINES)
        while (yield from reader.until((form.close, *self._triggers), self._thought)):
            if (yield from reader.take(form.close)):
                self._newlines, self.is_reasoning = 0, False
                yield from reader.take(form.handover)
                yield from reader.take(expected.gap) if expected.constrained else reader.span(_NEWLINES)
                return
            if expected.calls:
                yield from self._calls_in_thought(expected.calls, reader.encode(form.close))
        self._release("reasoning")

    def _calls_in_thought(self, form: CallFormat, close: bytes) -> Reading[None]:
        """They are real only if the model ends its reply with them. Otherwise it was thinking about them."""
        reader, start = self._reader, self._reader.position
        events: list[Event] = []
        calls = CallReader(reader, form, self._expected.tools, events.append)
        found = yield from calls.read()
        yield from reader.skip_space()
        if (closed_at := reader.since(start).find(close)) >= 0:
            reader.position = start + closed_at
        elif found and calls.whole and not (yield from reader.next_byte()) and not self._cut:
            self._newlines = 0
            self._events += events
            return
        elif reader.position == start:
            yield from reader.take(*self._triggers)
        self._thought(reader.since(start))

    def _call_event(self, event: Event) -> None:
        self._newlines = max(self._newlines - len(self._expected.lead), 0) if self._has_text else 0
        self._release("text")
        self._events.append(event)

    def _thought(self, data: bytes) -> None:
        self._write("reasoning", data, data.rstrip(b"\n"))

    def _text(self, data: bytes) -> None:
        self._has_text |= bool(data.strip(b"\n"))
        self._write("text", data, data.rstrip(b"\n") if self._triggers else data)

    def _write(self, kind: Literal["reasoning", "text"], data: bytes, shown: bytes) -> None:
        if shown:
            self._release(kind)
            self._events.append(Event(kind, shown))
        self._newlines += len(data) - len(shown)

    def _release(self, kind: Literal["reasoning", "text"]) -> None:
        if self._newlines:
            self._events.append(Event(kind, b"\n" * self._newlines))
            self._newlines = 0
