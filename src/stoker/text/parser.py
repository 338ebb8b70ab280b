"""Splits a streamed reply into reasoning, content and tool calls."""

import re
from copy import copy
from typing import Literal

from msgspec import Struct

from stoker.text.calls import CallParser, Emit, ParserEvent
from stoker.text.cursor import CONTROL, Cursor, Parsing
from stoker.text.formats import CallFormat, Envelope, ReasoningFormat
from stoker.text.markdown import MarkdownTracker
from stoker.text.schemas import Tool

Start = Literal["before", "inside", "after"]
_NEWLINES = re.compile(rb"\n*")
_BEFORE_MENTION = b" \"'(*"
_AFTER_MENTION = b"\"')*.,"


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
    repairs_markers: bool = True  # a missing trigger, or a value's missing closing marker, is assumed
    single_call: bool = False  # any call after the first is content


class ReplyParser:
    """Runs in linear time. The concatenated events do not depend on how the text is chunked."""

    def __init__(self, config: ParserConfig) -> None:
        self._config = config
        self._cursor = Cursor(config.controls)
        self._triggers = config.calls.triggers if config.calls else ()
        self._events: list[ParserEvent] = []
        self._newlines = 0  # buffered, since they are dropped if a marker follows
        self._has_text = config.continued and config.start == "after"
        self._call_parser = config.calls and CallParser(
            self._cursor, config.calls, config.tools, repairs_markers=config.repairs_markers, single=config.single_call
        )
        may_repair = config.repairs_markers and not config.constrained
        self._unopened = config.calls.unopened if config.calls and may_repair else None
        is_json = config.calls and isinstance(config.calls.arguments, Envelope)
        self._unopened_triggers = self._unopened.triggers if self._unopened and not is_json else ()
        self._tried_until = 0  # the end of the last text that only looked like a call without its trigger
        self._markdown = MarkdownTracker()  # follows the content
        self._mentions_open = False  # the content has the marker that opens reasoning
        self.is_reasoning = config.start == "inside"
        self.budget_spent = False  # the thinking budget forced the closing marker, so the model may write another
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
        self._cursor.cut = cut
        return self._run(b"")

    def _run(self, data: bytes) -> list[ParserEvent]:
        self._cursor.data += data
        next(self._progress, None)
        events, self._events = self._events, []
        for index, event in enumerate(events):
            if self._config.controls and CONTROL in event.data:
                events[index] = event._replace(data=event.data.replace(CONTROL, b""))
        return events

    def _reply(self) -> Parsing[None]:
        cursor, config, fmt = self._cursor, self._config, self._config.reasoning
        if fmt and config.start == "inside":
            yield from self._reasoning(fmt, config.continued)
        elif fmt and config.start == "before" and (yield from cursor.accept(fmt.open)):
            yield from self._reasoning(fmt)
        elif fmt and config.start == "after" and not (config.continued or config.constrained):
            yield from cursor.span(_NEWLINES)
        if config.constrained or not (self._triggers or self._has_text):
            yield from self._calls()
        if fmt:
            yield from cursor.take(fmt.content_prefix)
        yield from self._content()

    def _content(self) -> Parsing[None]:
        cursor, config, fmt = self._cursor, self._config, self._config.reasoning
        ignored = fmt.ignored if fmt else ()
        reasoning = (fmt.open, fmt.close) if fmt else ()
        # Without its trigger, a call that begins with JSON or a name is looked for only after a newline.
        unopened = (self._unopened_triggers or ("\n",)) if self._unopened else ()
        markers = () if config.constrained else (*ignored, *reasoning, *self._triggers, *unopened)
        yield from self._unopened_calls()
        while (yield from cursor.until(markers, self._add_text)):
            start = cursor.position
            if (yield from cursor.take(*ignored)):
                continue
            if fmt and (marker := (yield from cursor.take(*reasoning))):
                yield from self._reasoning_marker(fmt, marker)
            elif (yield from cursor.peek(*self._triggers)):
                if not (yield from self._calls()) and cursor.position == start:
                    cursor.skip_byte(self._add_text)
            elif not (self._unopened_triggers and (yield from self._unopened_calls())):
                cursor.skip_byte(self._add_text)
            yield from self._unopened_calls()
        self._flush("text")

    def _reasoning_marker(self, fmt: ReasoningFormat, marker: str) -> Parsing[None]:
        """Handles a marker in content. A closing one is dropped, unless the content seems to mention it."""
        if marker == fmt.open and fmt.reopens:
            self._flush("text")
            yield from self._reasoning(fmt)
        elif marker == fmt.open or (yield from self._is_mention()):
            self._mentions_open = marker == fmt.open
            self._add_text(marker.encode())
        else:
            self._events.append(ParserEvent("dropped", marker.encode()))
            if not self._has_text:
                yield from self._cursor.span(_NEWLINES)

    def _is_mention(self) -> Parsing[bool]:
        after = yield from self._cursor.next_byte()
        if self._markdown.in_code or self._mentions_open or (after and after in _AFTER_MENTION):
            return True
        is_all_content = not (after or self._has_text)
        before = self._markdown.last_byte
        return not self.budget_spent and (before in _BEFORE_MENTION or after == b" " or is_all_content)

    def _calls(self) -> Parsing[bool]:
        """Parses calls. Text that only looked like a call is emitted as content."""
        start = self._cursor.position
        if self._call_parser and (yield from self._call_parser.read(self._call_event)):
            yield from self._cursor.skip_space()
            return True
        self._add_text(self._cursor.since(start))
        return False

    def _unopened_calls(self) -> Parsing[bool]:
        """Parses calls that lack their trigger, unless they are in Markdown code."""
        start, markdown = self._cursor.position, self._markdown
        while self._call_parser and not markdown.in_code and (markdown.begins_line or self._unopened_triggers):
            if not (yield from self._read_unopened(self._call_parser, self._call_event, markdown.begins_line)):
                break
            yield from self._cursor.skip_space()
        return self._cursor.position > start

    def _read_unopened(self, calls: CallParser, emit: Emit, begins_line: bool) -> Parsing[bool]:
        """Consumes nothing unless there is a call. No text is tried twice, which keeps the time linear."""
        cursor, start = self._cursor, self._cursor.position
        if self._unopened is None or start < self._tried_until:
            return False
        if (yield from calls.read_unopened(emit, self._unopened, begins_line=begins_line)):
            return True
        self._tried_until, cursor.position = cursor.position, start
        return False

    def _reasoning(self, fmt: ReasoningFormat, continued: bool = False) -> Parsing[None]:
        cursor, config = self._cursor, self._config
        self.is_reasoning = True
        if not continued:
            yield from cursor.span(_NEWLINES)
        while (yield from cursor.until((fmt.close, *self._triggers, *self._unopened_triggers), self._add_reasoning)):
            if (yield from cursor.take(fmt.close)):
                self._newlines = 0
                self.is_reasoning = False
                yield from cursor.take(fmt.after_close)
                yield from cursor.take(config.after_reasoning) if config.constrained else cursor.span(_NEWLINES)
                return
            if self._call_parser:
                yield from self._calls_in_reasoning(copy(self._call_parser), cursor.encode(fmt.close))
        self._flush("reasoning")

    def _calls_in_reasoning(self, calls: CallParser, close: bytes) -> Parsing[None]:
        """Calls inside reasoning count only if they end the reply. Otherwise they are reasoning text."""
        cursor, start = self._cursor, self._cursor.position
        events: list[ParserEvent] = []
        if (yield from cursor.peek(*self._triggers)):
            found = yield from calls.read(events.append)
        else:
            found = yield from self._read_unopened(calls, events.append, cursor.data[start - 1 : start] in b"\n")
        yield from cursor.skip_space()
        if (closed_at := cursor.since(start).find(close)) >= 0:
            cursor.position = start + closed_at
        elif found and calls.complete and not (yield from cursor.next_byte()) and not cursor.cut:
            self._newlines = 0
            self._events += events
            return
        self._add_reasoning(cursor.since(start))
        if cursor.position == start:
            cursor.skip_byte(self._add_reasoning)

    def _call_event(self, event: ParserEvent) -> None:
        self._newlines = max(self._newlines - len(self._config.before_calls), 0) if self._has_text else 0
        self._flush("text")
        self._events.append(event)
        if event.kind == "call":  # What follows a call begins a line.
            self._markdown.feed(b"\n")

    def _add_reasoning(self, data: bytes) -> None:
        self._write("reasoning", data, data.rstrip(b"\n"))

    def _add_text(self, data: bytes) -> None:
        self._has_text |= bool(data.strip(b"\n"))
        self._markdown.feed(data)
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
