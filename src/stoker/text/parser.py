"""A reply, split into reasoning, content and tool calls as it is written."""

import re
from typing import Literal

from msgspec import Struct

from stoker.text.calls import CallParser, ParserEvent
from stoker.text.cursor import CONTROL, Cursor, Parsing
from stoker.text.formats import CallFormat, ReasoningFormat
from stoker.text.schemas import Tool

_NEWLINES = re.compile(rb"\n*")


class ParserConfig(Struct, frozen=True, kw_only=True):
    """What can follow one prompt."""

    reasoning: ReasoningFormat | None = None
    start: Literal["before", "inside", "after"] = "before"  # where the prompt ends, relative to the reasoning
    continued: bool = False  # the prompt ends in reasoning or content that the client began
    after_reasoning: str = ""  # the template's whitespace after reasoning
    calls: CallFormat | None = None  # None if no tool may be called
    tools: dict[str, Tool] = {}
    before_calls: str = ""  # the template's newlines between content and calls
    constrained: bool = False  # content follows a grammar, so nothing in it is framing or a call
    controls: frozenset[str] = frozenset()  # the parts of markers that are control tokens
    used_ids: frozenset[str] = frozenset()  # by earlier calls of the conversation


class ReplyParser:
    """Takes time linear in the text, and gives the same events, once joined, however the text is cut."""

    def __init__(self, expected: ParserConfig) -> None:
        self._expected = expected
        self._cursor = Cursor(expected.controls)
        self._triggers = expected.calls.triggers if expected.calls else ()
        self._events: list[ParserEvent] = []
        self._newlines = 0  # held back, since they are framing if a marker follows
        self._has_text = expected.continued and expected.start == "after"
        self._cut = False
        self.is_reasoning = expected.start == "inside"
        self._progress = self._reply()

    def feed(self, data: bytes) -> list[ParserEvent]:
        # Either byte is invalid, and reads as U+FFFD.
        return self._run(data.replace(CONTROL, b"\xfe") if self._expected.controls else data)

    def feed_control(self, text: bytes) -> list[ParserEvent]:
        """One that is part of no marker stays hidden."""
        return self._run(CONTROL + text) if text.decode() in self._expected.controls else []

    def finish(self, *, cut: bool = False) -> list[ParserEvent]:
        """`cut` says that the model did not end the reply itself."""
        self._cursor.ended, self._cut = True, cut
        return self._run(b"")

    def _run(self, data: bytes) -> list[ParserEvent]:
        self._cursor.data += data
        next(self._progress, None)
        events, self._events = self._events, []
        if self._expected.controls:
            return [event._replace(data=event.data.replace(CONTROL, b"")) for event in events]
        return events

    def _reply(self) -> Parsing[None]:
        cursor, expected, form = self._cursor, self._expected, self._expected.reasoning
        if form and expected.start == "inside":
            yield from self._think(form, expected.continued)
        elif form and expected.start == "before" and (yield from cursor.accept(form.open)):
            yield from self._think(form)
        elif form and expected.start == "after" and not (expected.continued or expected.constrained):
            yield from cursor.span(_NEWLINES)
        if expected.calls and (expected.constrained or not (self._triggers or self._has_text)):
            yield from self._calls(expected.calls)
        if form:
            yield from cursor.take(form.content_prefix)
        yield from self._content()

    def _content(self) -> Parsing[None]:
        cursor, expected, form = self._cursor, self._expected, self._expected.reasoning
        ignored = form.ignored if form else ()
        reopening = (form.open,) if form and form.reopens else ()
        markers = () if expected.constrained else (*ignored, *reopening, *self._triggers)
        while (yield from cursor.until(markers, self._text)):
            start = cursor.position
            if (yield from cursor.take(*ignored)):
                continue
            if form and (yield from cursor.take(*reopening)):
                self._release("text")
                yield from self._think(form)
            elif expected.calls and not (yield from self._calls(expected.calls)) and cursor.position == start:
                yield from cursor.take(*self._triggers)
                self._text(cursor.since(start))
        self._release("text")

    def _calls(self, form: CallFormat) -> Parsing[bool]:
        """What only looked like a call is content."""
        start = self._cursor.position
        if found := (yield from CallParser(self._cursor, form, self._expected.tools, self._call_event).read()):
            yield from self._cursor.skip_space()
        else:
            self._text(self._cursor.since(start))
        return found

    def _think(self, form: ReasoningFormat, continued: bool = False) -> Parsing[None]:
        cursor, expected = self._cursor, self._expected
        self.is_reasoning = True
        if not continued:
            yield from cursor.span(_NEWLINES)
        while (yield from cursor.until((form.close, *self._triggers), self._thought)):
            if (yield from cursor.take(form.close)):
                self._newlines, self.is_reasoning = 0, False
                yield from cursor.take(form.after_close)
                yield from cursor.take(expected.after_reasoning) if expected.constrained else cursor.span(_NEWLINES)
                return
            if expected.calls:
                yield from self._calls_in_thought(expected.calls, cursor.encode(form.close))
        self._release("reasoning")

    def _calls_in_thought(self, form: CallFormat, close: bytes) -> Parsing[None]:
        """They are real only if the model ends its reply with them. Otherwise it was thinking about them."""
        cursor, start = self._cursor, self._cursor.position
        events: list[ParserEvent] = []
        calls = CallParser(cursor, form, self._expected.tools, events.append)
        found = yield from calls.read()
        yield from cursor.skip_space()
        if (closed_at := cursor.since(start).find(close)) >= 0:
            cursor.position = start + closed_at
        elif found and calls.whole and not (yield from cursor.next_byte()) and not self._cut:
            self._newlines = 0
            self._events += events
            return
        elif cursor.position == start:
            yield from cursor.take(*self._triggers)
        self._thought(cursor.since(start))

    def _call_event(self, event: ParserEvent) -> None:
        self._newlines = max(self._newlines - len(self._expected.before_calls), 0) if self._has_text else 0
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
            self._events.append(ParserEvent(kind, shown))
        self._newlines += len(data) - len(shown)

    def _release(self, kind: Literal["reasoning", "text"]) -> None:
        if self._newlines:
            self._events.append(ParserEvent(kind, b"\n" * self._newlines))
            self._newlines = 0
