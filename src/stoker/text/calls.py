"""Reading a run of tool calls in any format of the table."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from stoker.text.arguments import MAX_NAME, read_json, read_quoted, read_tags
from stoker.text.formats import CallFormat, Envelope, Head, Name, Quoted, Tags, atoms
from stoker.text.reader import Reader, Reading
from stoker.text.schemas import Tool

ARGUMENT_KEYS = ("arguments", "parameters")  # models mix these up
ENVELOPE_KEYS = ("name", "type", *ARGUMENT_KEYS)
_WORD = re.compile(rb"[\w./\x80-\xf4-]*")


class Event(NamedTuple):
    """A `call` has the tool's name as its data, and the `arguments` that follow belong to it."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    data: bytes
    id: bytes = b""  # if the model gave the call one


class CallReader:
    """Nothing is emitted before a name is complete, so until then the text can still turn out to be content."""

    def __init__(
        self, reader: Reader, form: CallFormat, tools: Mapping[str, Tool], emit: Callable[[Event], object]
    ) -> None:
        self._reader = reader
        self._form = form
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)
        self._emit = emit
        self.count = 0
        self.whole = True  # the last call's arguments were

    def read(self) -> Reading[bool]:
        """If there was no call, the cursor is left where that became clear."""
        reader, form = self._reader, self._form
        if not ((yield from reader.accept(form.start)) and (yield from self._call())):
            return False
        while form.parallel:
            end = reader.position
            yield from reader.close(form.separator.strip())
            if not (yield from self._call()):
                reader.position = end
                break
        yield from reader.close(form.separator.strip() + " " + form.end)
        return True

    def _call(self) -> Reading[bool]:
        reader, syntax = self._reader, self._form.arguments
        start, count = reader.position, self.count
        for head in self._form.heads:
            reader.position = start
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
                whole = yield from read_tags(reader, self._arguments, syntax, tool, self._form.tail)
            elif isinstance(syntax, Quoted):
                whole = yield from read_quoted(reader, self._arguments, syntax)
            else:
                whole = yield from read_json(reader, self._arguments)
        self.whole = whole
        yield from reader.close(self._form.tail)
        return True

    def _head(self, head: Head) -> Reading[Event | None]:
        reader, call = self._reader, Event("call", b"")
        for index, part in enumerate(head):
            if isinstance(part, str):
                if not (yield from reader.accept(part)):
                    return None
            elif isinstance(part, Name):
                if not (name := (yield from self._name(ends_head=not "".join(map(str, head[index + 1 :])).strip()))):
                    return None
                call = call._replace(data=name)
            else:
                start = reader.position
                if not (yield from reader.until(atoms(str(head[index + 1]))[:1], limit=MAX_NAME)):
                    reader.position = start
                    return None
                call = call._replace(id=reader.since(start)) if part.is_id else call
        return call

    def _name(self, ends_head: bool) -> Reading[bytes]:
        reader = self._reader
        yield from reader.skip_space()
        start = reader.position
        yield from reader.take(*self._names)  # these may hold any character
        yield from reader.span(_WORD)
        name, end = reader.since(start), reader.position
        if ends_head:  # only what comes next tells a name from a word of prose
            yield from reader.skip_space()
            syntax = self._form.arguments
            follows = (atoms(syntax.key)[0], atoms(self._form.tail)[0]) if isinstance(syntax, Tags) else ("{",)
            known = name.decode(errors="replace") in self._tools and end < len(reader.data)
            name = name if known or (yield from reader.peek(*follows)) else b""
        return name

    def _envelope(self) -> Reading[bool]:
        """Without a marker, only an offered name and its arguments tell a call from an answer in JSON."""
        reader, bare = self._reader, not self._form.triggers
        name, held, opened, has_arguments = "", bytearray(), False, False
        if not (yield from reader.accept("{")):
            return False
        while key := (yield from self._string()):
            if not (yield from reader.accept(":")) or (bare and not opened and key not in ENVELOPE_KEYS):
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
                self._open(Event("call", name.encode()))
                self._arguments(bytes(held))
            sink = (self._arguments if opened else held.extend) if is_arguments else len
            if key and not (yield from self._member(sink)):
                return False
            if not (yield from reader.accept(",")):
                break
        if (closed := (yield from reader.accept("}"))) and opened and not has_arguments:
            self._arguments(b"{}")
        return closed

    def _member(self, sink: Callable[[bytes], object]) -> Reading[bool]:
        yield from self._reader.skip_space()
        if (yield from self._reader.take("null", '""')):
            sink(b"{}")
            return True
        if (yield from self._reader.peek('"')):  # some models write their arguments as a string of JSON
            start = self._reader.position
            sink((yield from self._string()).encode() or self._reader.since(start))
            return True
        return (yield from read_json(self._reader, sink))

    def _string(self) -> Reading[str]:
        """Empty unless a JSON string comes next."""
        text = bytearray()
        yield from self._reader.skip_space()
        if (yield from self._reader.peek('"')):
            yield from read_json(self._reader, text.extend)
        with suppress(ValueError):
            return msgspec.json.decode(text, type=str)
        return ""

    def _open(self, call: Event) -> None:
        self.count += 1
        self._emit(call)

    def _arguments(self, data: bytes) -> None:
        if data:
            self._emit(Event("arguments", data))
