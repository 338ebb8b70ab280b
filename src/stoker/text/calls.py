"""Parses consecutive tool calls in any `CallFormat`."""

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
    """A `call` event's data is the tool's name. The `arguments` events that follow belong to that call."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    data: bytes
    id: bytes = b""  # if the model gave the call one


class CallParser:
    """Emits nothing until a tool's name is complete, because until then the text may be content."""

    def __init__(
        self, cursor: Cursor, fmt: CallFormat, tools: Mapping[str, Tool], emit: Callable[[ParserEvent], object]
    ) -> None:
        self._cursor = cursor
        self._fmt = fmt
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)
        self._emit = emit
        self.count = 0
        self.complete = True  # whether the last call's arguments were complete

    def read(self) -> Parsing[bool]:
        """Returns whether there was a call. If not, the cursor stays where that became clear."""
        cursor, fmt = self._cursor, self._fmt
        if not ((yield from cursor.accept(fmt.start)) and (yield from self._call())):
            return False
        while fmt.parallel:
            end = cursor.position
            yield from cursor.close(fmt.separator.strip())
            if not (yield from self._call()):
                cursor.position = end
                break
        yield from cursor.close(fmt.separator.strip() + " " + fmt.end)
        return True

    def _call(self) -> Parsing[bool]:
        cursor, syntax = self._cursor, self._fmt.arguments
        start, count = cursor.position, self.count
        for header in self._fmt.headers:
            cursor.position = start
            if call := (yield from self._header(header)):
                break
        else:
            return False
        if isinstance(syntax, Envelope):
            complete = yield from self._envelope()
            if self.count == count:
                return False
        else:
            self._open(call)
            if isinstance(syntax, Tags):
                tool = self._tools.get(call.data.decode(errors="replace"), Tool({}))
                complete = yield from read_tags(cursor, self._arguments, syntax, tool, self._fmt.tail)
            elif isinstance(syntax, Quoted):
                complete = yield from read_quoted(cursor, self._arguments, syntax)
            else:
                complete = yield from read_json(cursor, self._arguments)
        self.complete = complete
        yield from cursor.close(self._fmt.tail)
        return True

    def _header(self, header: Header) -> Parsing[ParserEvent | None]:
        cursor, call = self._cursor, ParserEvent("call", b"")
        for index, part in enumerate(header):
            if isinstance(part, str):
                if not (yield from cursor.accept(part)):
                    return None
            elif isinstance(part, ToolName):
                rest = "".join(map(str, header[index + 1 :]))
                if not (name := (yield from self._name(is_last=not rest.strip()))):
                    return None
                call = call._replace(data=name)
            else:
                start = cursor.position
                if not (yield from cursor.until(marker_parts(str(header[index + 1]))[:1], limit=MAX_NAME)):
                    cursor.position = start
                    return None
                call = call._replace(id=cursor.since(start)) if part.is_id else call
        return call

    def _name(self, is_last: bool) -> Parsing[bytes]:
        cursor = self._cursor
        yield from cursor.skip_space()
        start = cursor.position
        yield from cursor.take(*self._names)  # these may hold any character
        yield from cursor.span(_WORD)
        name, end = cursor.since(start), cursor.position
        if is_last:  # only what follows distinguishes a name from prose
            yield from cursor.skip_space()
            syntax = self._fmt.arguments
            follows = ["{"]
            if isinstance(syntax, Tags):
                follows = [marker_parts(marker)[0] for marker in (syntax.key, self._fmt.tail)]
            known = name.decode(errors="replace") in self._tools and end < len(cursor.data)
            name = name if known or (yield from cursor.peek(*follows)) else b""
        return name

    def _envelope(self) -> Parsing[bool]:
        """In a format without markers, an object is a call only if it names an offered tool and has arguments."""
        cursor, bare = self._cursor, not self._fmt.triggers
        name = ""
        held = bytearray()  # arguments that precede the name
        opened = has_arguments = False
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
        closed = yield from cursor.accept("}")
        if closed and opened and not has_arguments:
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
        """Returns the next JSON string, or "" if none comes next."""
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
