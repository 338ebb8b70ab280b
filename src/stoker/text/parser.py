"""Splits a streamed reply into reasoning, content and tool calls."""

import re
from typing import Literal

from msgspec import Struct

from stoker.text.calls import CallParser, ParserEvent
from stoker.text.cursor import CONTROL, Cursor, Parsing
from stoker.text.formats import CallFormat, ReasoningFormat
from stoker.text.schemas import Tool

Start = Literal["before", "inside", "after"]
_NEWLINES = re.compile(rb"\n*")


class ParserConfig(Struct, frozen=True, kw_only=True):
    """What the reply to one prompt may contain."""

    reasoning: ReasoningFormat | None = None
    start: Start = "before"  # where the prompt ends, relative to the reasoning
    continued: bool = False  # the prompt ends in reasoning or content that the client began
    after_reasoning: str = ""  # the template's whitespace after reasoning
    calls: CallFormat | None = None  # None if no tool may be called
    tools: dict[str, Tool] = {}
    before_calls: str = ""  # the template's newlines between content and calls
    constrained: bool = False  # content follows a grammar, so it is not searched for markers
    controls: frozenset[str] = frozenset()  # the parts of markers that are control tokens
    used_ids: frozenset[str] = frozenset()  # the ids of earlier calls


class ReplyParser:
    """Runs in linear time. The concatenated events do not depend on how the text is chunked."""

    def __init__(self, config: ParserConfig) -> None:
        self._config = config
        self._cursor = Cursor(config.controls)
        self._triggers = config.calls.triggers if config.calls else ()
        self._events: list[ParserEvent] = []
        self._newlines = 0  # buffered, since they are dropped if a marker follows
        self._has_text = config.continued and config.start == "after"
        self._cut = False
        self.is_reasoning = config.start == "inside"
        self._progress = self._reply()

    def feed(self, data: bytes) -> list[ParserEvent]:
        # Text must not contain CONTROL. Its replacement is invalid UTF-8 too, so both decode as U+FFFD.
        return self._run(data.replace(CONTROL, b"\xfe") if self._config.controls else data)

    def feed_control(self, text: bytes) -> list[ParserEvent]:
        """Parses a control token, or drops it if it is not part of a marker."""
        return self._run(CONTROL + text) if text.decode() in self._config.controls else []

    def finish(self, *, cut: bool = False) -> list[ParserEvent]:
        """`cut` says that the model did not end the reply itself."""
        self._cursor.ended = True
        self._cut = cut
        return self._run(b"")

    def _run(self, data: bytes) -> list[ParserEvent]:
        self._cursor.data += data
        next(self._progress, None)
        events, self._events = self._events, []
        if self._config.controls:
            return [event._replace(data=event.data.replace(CONTROL, b"")) for event in events]
        return events

    def _reply(self) -> Parsing[None]:
        cursor, config, fmt = self._cursor, self._config, self._config.reasoning
        if fmt and config.start == "inside":
            yield from self._reasoning(fmt, config.continued)
        elif fmt and config.start == "before" and (yield from cursor.accept(fmt.open)):
            yield from self._reasoning(fmt)
        elif fmt and config.start == "after" and not (config.continued or config.constrained):
            yield from cursor.span(_NEWLINES)
        if config.calls and (config.constrained or not (self._triggers or self._has_text)):
            yield from self._calls(config.calls)
        if fmt:
            yield from cursor.take(fmt.content_prefix)
        yield from self._content()

    def _content(self) -> Parsing[None]:
        cursor, config, fmt = self._cursor, self._config, self._config.reasoning
        ignored = fmt.ignored if fmt else ()
        reopening = (fmt.open,) if fmt and fmt.reopens else ()
        markers = () if config.constrained else (*ignored, *reopening, *self._triggers)
        while (yield from cursor.until(markers, self._add_text)):
            start = cursor.position
            if (yield from cursor.take(*ignored)):
                continue
            if fmt and (yield from cursor.take(*reopening)):
                self._flush("text")
                yield from self._reasoning(fmt)
            elif config.calls and not (yield from self._calls(config.calls)) and cursor.position == start:
                yield from cursor.take(*self._triggers)
                self._add_text(cursor.since(start))
        self._flush("text")

    def _calls(self, fmt: CallFormat) -> Parsing[bool]:
        """Parses calls. Text that only looked like a call is emitted as content."""
        start = self._cursor.position
        if found := (yield from CallParser(self._cursor, fmt, self._config.tools, self._call_event).read()):
            yield from self._cursor.skip_space()
        else:
            self._add_text(self._cursor.since(start))
        return found

    def _reasoning(self, fmt: ReasoningFormat, continued: bool = False) -> Parsing[None]:
        cursor, config = self._cursor, self._config
        self.is_reasoning = True
        if not continued:
            yield from cursor.span(_NEWLINES)
        while (yield from cursor.until((fmt.close, *self._triggers), self._add_reasoning)):
            if (yield from cursor.take(fmt.close)):
                self._newlines = 0
                self.is_reasoning = False
                yield from cursor.take(fmt.after_close)
                yield from cursor.take(config.after_reasoning) if config.constrained else cursor.span(_NEWLINES)
                return
            if config.calls:
                yield from self._calls_in_reasoning(config.calls, cursor.encode(fmt.close))
        self._flush("reasoning")

    def _calls_in_reasoning(self, fmt: CallFormat, close: bytes) -> Parsing[None]:
        """Calls inside reasoning count only if they end the reply. Otherwise they are reasoning text."""
        cursor, start = self._cursor, self._cursor.position
        events: list[ParserEvent] = []
        calls = CallParser(cursor, fmt, self._config.tools, events.append)
        found = yield from calls.read()
        yield from cursor.skip_space()
        if (closed_at := cursor.since(start).find(close)) >= 0:
            cursor.position = start + closed_at
        elif found and calls.complete and not (yield from cursor.next_byte()) and not self._cut:
            self._newlines = 0
            self._events += events
            return
        elif cursor.position == start:
            yield from cursor.take(*self._triggers)
        self._add_reasoning(cursor.since(start))

    def _call_event(self, event: ParserEvent) -> None:
        self._newlines = max(self._newlines - len(self._config.before_calls), 0) if self._has_text else 0
        self._flush("text")
        self._events.append(event)

    def _add_reasoning(self, data: bytes) -> None:
        self._write("reasoning", data, data.rstrip(b"\n"))

    def _add_text(self, data: bytes) -> None:
        self._has_text |= bool(data.strip(b"\n"))
        self._write("text", data, data.rstrip(b"\n") if self._triggers else data)

    def _write(self, kind: Literal["reasoning", "text"], data: bytes, shown: bytes) -> None:
        if shown:
            self._flush(kind)
            self._events.append(ParserEvent(kind, shown))
        self._newlines += len(data) - len(shown)

    def _flush(self, kind: Literal["reasoning", "text"]) -> None:
        if self._newlines:
            self._events.append(ParserEvent(kind, b"\n" * self._newlines))
            self._newlines = 0
