"""Reads a call that is one JSON object, with the tool's name and the arguments as members."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from stoker.text.cursor import Cursor, Parsing
from stoker.text.formats import CallFormat, marker_parts
from stoker.text.json_repair import JsonReader, JsonWriter, repair
from stoker.text.schemas import Tool

ARGUMENT_KEYS = ("arguments", "parameters")  # models mix these up
ENVELOPE_KEYS = ("name", "type", *ARGUMENT_KEYS)
_UNUSED_KEYS = frozenset({"type", "id"})


class EnvelopeReader:
    def __init__(self, cursor: Cursor, out: JsonWriter, fmt: CallFormat, tools: Mapping[str, Tool]) -> None:
        self._cursor = cursor
        self._out = out
        self._fmt = fmt
        self._tools = tools

    def read(self, open_call: Callable[[str], bool], *, bare: bool) -> Parsing[bool]:
        """Returns whether the call was complete.

        A `bare` object follows no trigger, so it is a call only if it names an offered tool and has arguments.
        """
        cursor = self._cursor
        name = ""
        other_keys = set()
        opened = has_arguments = False
        if not (yield from cursor.accept("{")):
            return False
        if not bare and (yield from cursor.accept("{")):
            self._out.slips.add("an extra bracket")
        while key := (yield from self._string()):
            if not (yield from cursor.accept(":")) or (bare and not opened and key not in ENVELOPE_KEYS):
                return False
            is_name, is_arguments = key == "name" and not name, key in ARGUMENT_KEYS and not has_arguments
            has_arguments |= is_arguments
            if is_name and (not (name := (yield from self._string())) or (bare and name not in self._tools)):
                return False
            if name and not opened and (has_arguments or not bare) and not (opened := open_call(name)):
                return False
            if not (is_name or is_arguments):
                other_keys.add(key)
            if not (is_name or (yield from self._arguments() if is_arguments else self._skip_value())):
                return False
            if not (yield from cursor.accept(",")):
                break
        return opened and (yield from self._end(self._tools.get(name, Tool({})), other_keys, has_arguments))

    def _end(self, tool: Tool, other_keys: set[str], has_arguments: bool) -> Parsing[bool]:
        """The call is ambiguous if one of `other_keys` may be an argument, or may hold the arguments."""
        cursor, out, listed = self._cursor, self._out, tool.listed_keys()
        if not has_arguments:
            out.closing = b"{}"
            out.ambiguous |= not other_keys <= _UNUSED_KEYS - listed
            return (yield from cursor.accept("}"))
        out.ambiguous |= not (other_keys - _UNUSED_KEYS).isdisjoint({*listed, *ENVELOPE_KEYS})
        if (yield from cursor.accept("}")):
            return not (other_keys and (yield from cursor.lookahead(cursor.accept("}"))))
        yield from cursor.skip_space()
        out.slips.add("a missing brace")
        fmt = self._fmt
        follows = (*marker_parts(f"{fmt.tail} {fmt.end}"), *fmt.triggers, *["{"] * bool(fmt.start))
        return not (yield from cursor.next_byte()) or bool((yield from cursor.peek(*follows)))

    def _arguments(self) -> Parsing[bool]:
        cursor, out = self._cursor, self._out
        yield from cursor.skip_space()
        start = cursor.position
        if (yield from cursor.take("null", "None", '""')):
            out.closing = b"{}"
        elif not (yield from cursor.peek('"', "'")):
            return (yield from JsonReader(cursor, out).read())
        elif inner := repair((yield from self._string()).encode()):
            out.write(bytes(inner.streamed))
            out.closing = inner.closing
            out.slips |= {*inner.slips, "arguments in a string"}
        else:
            out.write(cursor.since(start))
        return True

    def _skip_value(self) -> Parsing[bool]:
        return JsonReader(self._cursor, JsonWriter()).read()

    def _string(self) -> Parsing[str]:
        """Returns the next string, or "" if none comes next."""
        text = JsonWriter()
        yield from self._cursor.skip_space()
        if (yield from self._cursor.peek('"', "'")):
            yield from JsonReader(self._cursor, text).read()
        self._out.slips |= text.slips
        self._out.ambiguous |= text.ambiguous
        with suppress(ValueError):
            return msgspec.json.decode(text.text, type=str)
        return ""
