"""Parsing a run of tool calls in any format of the table."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from stoker.text.arguments import MAX_NAME, read_json, read_quoted, read_tags
from stoker.text.cursor import Cursor, Parsing
from stoker.text.formats import CallFormat, Envelope, Header, Quoted, Tags, ToolName, marker_parts
from stoker.text.schemas import Tool

ARGUMENT_KEYS = ("arguments", "parameters")  # models mix these up
ENVELOPE_KEYS = ("name", "type", *ARGUMENT_KEYS)
_WORD = re.compile(rb"[\w./\x80-\xf4-]*")


class ParserEvent(NamedTuple):
    """A `call` has the tool's name as its data, and the `arguments` that follow belong to it."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    data: bytes
    id: bytes = b""  # if the model gave the call one


class CallParser:
    """Nothing is emitted before a name is complete, so until then the text can still turn out to be content."""

    def __init__(
        self, cursor: Cursor, form: CallFormat, tools: Mapping[str, Tool], emit: Callable[[ParserEvent], object]
    ) -> None:
        self._cursor = cursor
        self._form = form
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)
        self._emit = emit
        self.count = 0
        self.whole = True  # the last call's arguments were

    def read(self) -> Parsing[bool]:
        """If there was no call, the cursor is left where that became clear."""
        cursor, form = self._cursor, self._form
        if not ((yield from cursor.accept(form.start)) and (yield from self._call())):
            return False
        while form.parallel:
            end = cursor.position
            yield from cursor.close(form.separator.strip())
            if not (yield from self._call()):
                cursor.position = end
                break
        yield from cursor.close(form.separator.strip() + " " + form.end)
        return True

    def _call(self) -> Parsing[bool]:
        cursor, syntax = self._cursor, self._form.arguments
        start, count = cursor.position, self.count
        for head in self._form.headers:
            cursor.position = start
            if call := (yield from self._head(head)):
                break
        else:
            return False
        if isinstance(syntax, Envelope):
            whole = yield from self._envelope()
            if self.count == count:
                return False
        else:
            self._open(call)
            if isinstance(syntax, Tags):
                tool = self._tools.get(call.data.decode(errors="replace"), Tool({}))
                whole = yield from read_tags(cursor, self._arguments, syntax, tool, self._form.tail)
            elif isinstance(syntax, Quoted):
                whole = yield from read_quoted(cursor, self._arguments, syntax)
            else:
                whole = yield from read_json(cursor, self._arguments)
        self.whole = whole
        yield from cursor.close(self._form.tail)
        return True

    def _head(self, head: Header) -> Parsing[ParserEvent | None]:
        cursor, call = self._cursor, ParserEvent("call", b"")
        for index, part in enumerate(head):
            if isinstance(part, str):
                if not (yield from cursor.accept(part)):
                    return None
            elif isinstance(part, ToolName):
                if not (name := (yield from self._name(ends_head=not "".join(map(str, head[index + 1 :])).strip()))):
                    return None
                call = call._replace(data=name)
            else:
                start = cursor.position
                if not (yield from cursor.until(marker_parts(str(head[index + 1]))[:1], limit=MAX_NAME)):
                    cursor.position = start
                    return None
                call = call._replace(id=cursor.since(start)) if part.is_id else call
        return call

    def _name(self, ends_head: bool) -> Parsing[bytes]:
        cursor = self._cursor
        yield from cursor.skip_space()
        start = cursor.position
        yield from cursor.take(*self._names)  # these may hold any character
        yield from cursor.span(_WORD)
        name, end = cursor.since(start), cursor.position
        if ends_head:  # only what comes next tells a name from a word of prose
            yield from cursor.skip_space()
            syntax = self._form.arguments
            follows = (
                (marker_parts(syntax.key)[0], marker_parts(self._form.tail)[0]) if isinstance(syntax, Tags) else ("{",)
            )
            known = name.decode(errors="replace") in self._tools and end < len(cursor.data)
            name = name if known or (yield from cursor.peek(*follows)) else b""
        return name

    def _envelope(self) -> Parsing[bool]:
        """Without a marker, only an offered name and its arguments tell a call from an answer in JSON."""
        cursor, bare = self._cursor, not self._form.triggers
        name, held, opened, has_arguments = "", bytearray(), False, False
        if not (yield from cursor.accept("{")):
            return False
        while key := (yield from self._string()):
            if not (yield from cursor.accept(":")) or (bare and not opened and key not in ENVELOPE_KEYS):
                return False
            is_arguments = key in ARGUMENT_KEYS and not has_arguments
            has_arguments |= is_arguments
            if key == "name" and not name:
                name = yield from self._string()
                if not name or (bare and name not in self._tools):
                    return False
                key = ""
            if name and not opened and (has_arguments or not bare):
                opened = True
                self._open(ParserEvent("call", name.encode()))
                self._arguments(bytes(held))
            sink = (self._arguments if opened else held.extend) if is_arguments else len
            if key and not (yield from self._member(sink)):
                return False
            if not (yield from cursor.accept(",")):
                break
        if (closed := (yield from cursor.accept("}"))) and opened and not has_arguments:
            self._arguments(b"{}")
        return closed

    def _member(self, sink: Callable[[bytes], object]) -> Parsing[bool]:
        yield from self._cursor.skip_space()
        if (yield from self._cursor.take("null", '""')):
            sink(b"{}")
            return True
        if (yield from self._cursor.peek('"')):  # some models write their arguments as a string of JSON
            start = self._cursor.position
            sink((yield from self._string()).encode() or self._cursor.since(start))
            return True
        return (yield from read_json(self._cursor, sink))

    def _string(self) -> Parsing[str]:
        """Empty unless a JSON string comes next."""
        text = bytearray()
        yield from self._cursor.skip_space()
        if (yield from self._cursor.peek('"')):
            yield from read_json(self._cursor, text.extend)
        with suppress(ValueError):
            return msgspec.json.decode(text, type=str)
        return ""

    def _open(self, call: ParserEvent) -> None:
        self.count += 1
        self._emit(call)

    def _arguments(self, data: bytes) -> None:
        if data:
            self._emit(ParserEvent("arguments", data))
