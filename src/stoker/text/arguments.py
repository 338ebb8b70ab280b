"""Parses a tool call's arguments in each syntax, and streams them to a sink as JSON.

Each parser returns whether the arguments were complete. If they were not, their JSON is left unclosed.
"""

import json
import re
from contextlib import suppress

import msgspec

from stoker.text.cursor import Cursor, Parsing, Sink
from stoker.text.formats import Quoted, Tags, marker_parts
from stoker.text.schemas import ALL_TYPES, Tool, needs_quotes, type_of, types_of

MAX_NAME = 256
_IN_STRING = re.compile(rb'[^"\\]*')
_SCALAR = re.compile(rb"[\w.+-]*")
_BETWEEN_BRACKETS = re.compile(rb'[^"{}\[\]<`\xff]*')  # the last three can only begin a marker
_BARE_KEY = re.compile(rb"[^:{}<\xff]*")
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_PYTHON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}  # some templates write these
_PREFIXES = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
    "string": ('"',),
}


def read_json(cursor: Cursor, sink: Sink) -> Parsing[bool]:
    """Copies one JSON value to the sink. It only finds the value's end, and validates nothing."""
    yield from cursor.skip_space()
    if not (yield from cursor.peek('"', "{", "[")):
        return bool((yield from cursor.span(_SCALAR, sink)))
    depth = 0
    while char := (yield from cursor.take('"', "{", "}", "[", "]")):
        sink(char.encode())
        if char != '"':
            depth += 1 if char in "{[" else -1
        elif not (yield from _rest_of_string(cursor, sink)):
            return False
        if not depth:
            return True
        yield from cursor.span(_BETWEEN_BRACKETS, sink)
    return False


def _rest_of_string(cursor: Cursor, sink: Sink) -> Parsing[bool]:
    while True:
        yield from cursor.span(_IN_STRING, sink)
        if not (char := (yield from cursor.take('"', '\\"', "\\\\", "\\"))):
            return False
        sink(char.encode())
        if char == '"':
            return True


def read_tags(cursor: Cursor, sink: Sink, tags: Tags, tool: Tool, tail: str) -> Parsing[bool]:
    opening = b"{"
    while (yield from cursor.accept(tags.key)):
        start = cursor.position
        yield from cursor.until(marker_parts(tags.value)[:1], limit=MAX_NAME)
        key = cursor.since(start).strip()
        if (yield from cursor.accept(tags.value)):
            types, quotes = (frozenset({"string"}), False) if tags.json_value else _schema_types(tool, key)
        elif tags.json_value and (yield from cursor.accept(tags.json_value)):
            types, quotes = ALL_TYPES - {"string"}, False
        else:
            return False
        sink(b'%s"%s": ' % (opening, _escape(key)))
        opening = b", "
        if not (yield from _bare_value(cursor, sink, tags, types, quotes)):
            return False
    yield from cursor.skip_space()
    if (yield from cursor.peek(*marker_parts(tail))):
        sink(b"{}" if opening == b"{" else b"}")
        return True
    yield from cursor.close(tags.key)
    return False


def _schema_types(tool: Tool, key: bytes) -> tuple[frozenset[str], bool]:
    branches = tool.branches(key.decode(errors="replace"))
    return frozenset().union(*map(types_of, branches)), tool.strict and any(map(needs_quotes, branches))


def _bare_value(cursor: Cursor, sink: Sink, tags: Tags, types: frozenset[str], quotes: bool) -> Parsing[bool]:
    """Streams a string. A value that may have another type is buffered, and is a string if it does not parse."""
    ends = (tags.pad + tags.end.strip(), tags.end.strip())
    as_json = types if quotes else types - {"string"}
    yield from cursor.take(tags.pad)
    start = cursor.position
    yield from cursor.skip_space()
    may_be_json = yield from cursor.peek(*(prefix for kind in as_json for prefix in _PREFIXES[kind]))
    cursor.position = start
    if "string" in types and not may_be_json:
        return (yield from _string_until(cursor, sink, ends))
    if not (yield from cursor.until(ends)):
        sink(cursor.since(start))
        return False
    sink(_cast(cursor.since(start), as_json if "string" in types else ALL_TYPES))
    yield from cursor.take(*ends)
    return True


def _cast(text: bytes, types: frozenset[str]) -> bytes:
    value = _PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        if type_of(msgspec.json.decode(value)) in types:
            return value
    return b'"%s"' % _escape(text)


def read_quoted(cursor: Cursor, sink: Sink, syntax: Quoted) -> Parsing[bool]:
    """Also accepts plain JSON, so that a grammar can fall back on JSON for any part of a schema."""
    brackets: list[str] = []
    wants_key = False
    while True:
        yield from cursor.skip_space()
        char = yield from cursor.take(*("{}[],:" if brackets else "{"))
        if char:
            sink(char.encode() + b" " * (char in ",:"))
            if char in "{[":
                brackets.append(char)
            elif char in "}]":
                brackets.pop()
            if not brackets:
                return True
        elif not brackets or not (yield from _quoted_item(cursor, sink, syntax.quote, wants_key)):
            return False
        wants_key = char in ("{", ",") and brackets[-1] == "{"


def _quoted_item(cursor: Cursor, sink: Sink, quote: str, is_key: bool) -> Parsing[bool]:
    if (yield from cursor.take(quote)):
        return (yield from _string_until(cursor, sink, (quote,)))
    if (yield from cursor.peek('"')):
        return (yield from read_json(cursor, sink))
    if word := (yield from cursor.span(_BARE_KEY if is_key else _SCALAR)):
        sink(b'"%s"' % _escape(word.strip()) if is_key else _cast(word, ALL_TYPES))
    return bool(word)


def _string_until(cursor: Cursor, sink: Sink, ends: tuple[str, ...]) -> Parsing[bool]:
    sink(b'"')
    yield from cursor.until(ends, lambda text: sink(_escape(text)))
    complete = bool((yield from cursor.take(*ends)))
    if complete:
        sink(b'"')
    return complete


def _escape(text: bytes) -> bytes:
    return _NEEDS_ESCAPE.sub(lambda match: json.dumps(match[0].decode())[1:-1].encode(), text)
