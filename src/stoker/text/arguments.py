"""Reads arguments in the syntaxes other than JSON, and writes them as JSON.

A reader returns whether the arguments were complete. A bare string whose closing marker is missing ends where
another argument or the call's end begins.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import msgspec

from stoker.text.cursor import CONTROL, Cursor, Parsing, Sink
from stoker.text.formats import CallFormat, Quoted, Tags, marker_parts
from stoker.text.json_repair import PYTHON_WORDS, SCALAR, JsonReader, JsonWriter, quoted, repair
from stoker.text.schemas import ALL_TYPES, Tool, needs_quotes, type_of, types_of

MAX_NAME = 256
MAX_LOOKAHEAD = 256  # bytes that are held back to decide whether something has ended
_QUOTED_KEY = re.compile(rb'[^:,"{}<\xff]*')
_KEYWORD = re.compile(rb"""[^\s=,()\[\]{}<>'"\xff]*""")
_QUOTED_MEMBER = re.compile(rb",\s*\w+[:=]")
_DAMAGED_KEY = re.compile(r'[<\n="]')
_LAST_QUOTE = re.compile(rb"""(["'])[|>]*\s*\Z""")
_REST_OF_TAG = re.compile(rb"[^\s<\xff]*")
_LAST_TAG = re.compile(rb"</([^\s<>]*)>?\s*\Z")
_PREFIXES = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
    "string": ('"',),
}


class CallContext(NamedTuple):
    """What a reader needs to know about the call that it is in."""

    fmt: CallFormat
    tool: Tool
    repairs_markers: bool
    ends_here: Callable[[], Parsing[bool]]  # whether the call ends at the cursor, which it does not move


class TagReader:
    def __init__(self, cursor: Cursor, out: JsonWriter, tags: Tags, call: CallContext) -> None:
        self._cursor = cursor
        self._out = out
        self._tags = tags
        self._call = call
        self._listed = call.tool.listed_keys()
        self._seen: set[str] = set()
        self._end = tags.end.strip()
        self._newline = tags.end.removeprefix(self._end)
        self._pad = ""  # what preceded the current value

    def read(self) -> Parsing[bool]:
        cursor, out, call = self._cursor, self._out, self._call
        while (yield from cursor.accept(self._tags.key)):
            key, marker, has_quotes = yield from self._key()
            if not marker:
                return False
            if has_quotes:
                out.slips.add("extra quotes")
            if marker == self._tags.short_value:
                out.slips.add("a missing opening marker")
            out.write(b"%s%s: " % (b", " if self._seen else b"{", quoted(key.encode())))
            self._seen.add(key)
            if not (yield from self._value(*self._types(key, marker))):
                return False
        yield from cursor.skip_space()
        if not (yield from cursor.peek(*marker_parts(call.fmt.tail))):
            if not (call.tool.required_keys() <= self._seen and (yield from call.ends_here())):
                yield from cursor.close(self._tags.key)
                return False
            out.slips.add("a missing closing marker")
        out.write(b"" if self._seen else b"{")
        out.closing = b"}"
        return True

    def _key(self) -> Parsing[tuple[str, str, bool]]:
        """Returns a key, the marker that opens its value or "" if there is none, and whether the key had quotes."""
        cursor, tags, start = self._cursor, self._tags, self._cursor.position
        yield from cursor.until(marker_parts(tags.value)[:1], limit=MAX_NAME)
        key = cursor.since(start).strip().decode(errors="replace")
        has_quotes = key not in self._listed and len(key) > 2 and key[0] + key[-1] in ('""', "''")
        key = key[1:-1] if has_quotes else key
        return key, (yield from self._value_marker(key)), has_quotes

    def _value_marker(self, key: str) -> Parsing[str]:
        cursor, tags = self._cursor, self._tags
        if key not in self._listed and _DAMAGED_KEY.search(key):
            return ""
        for marker in filter(None, (tags.value, tags.json_value)):
            if (yield from cursor.accept(marker)):
                return marker
        is_short = key in self._listed and (yield from cursor.take(tags.short_value))
        # A tag at this point may be a damaged marker as well as the value.
        return tags.short_value if is_short and (yield from cursor.next_byte()) not in b"<\xff" else ""

    def _types(self, key: str, marker: str) -> tuple[frozenset[str], bool]:
        """Returns the value's possible types, and whether a string is in quotes."""
        tags, tool = self._tags, self._call.tool
        if tags.json_value and marker != tags.short_value:
            return ALL_TYPES - {"string"} if marker == tags.json_value else frozenset({"string"}), False
        branches = tool.branches(key)
        return frozenset().union(*map(types_of, branches)), tool.strict and any(map(needs_quotes, branches))

    def _value(self, types: frozenset[str], quotes: bool) -> Parsing[bool]:
        """Streams a string. A value that may have another type is buffered, and is a string if it does not parse."""
        cursor, out = self._cursor, self._out
        as_json = types if quotes else types - {"string"}
        self._pad = (yield from cursor.take(self._tags.pad)) or ""
        start = cursor.position
        yield from cursor.skip_space()
        may_be_json = yield from cursor.peek(*(prefix for kind in as_json for prefix in _PREFIXES[kind]))
        cursor.position = start
        if "string" in types and not may_be_json:
            return (yield from _bare_string(out, self._text))
        text = bytearray()
        if not (yield from self._text(text.extend)):
            out.write(bytes(text))
            return False
        value = _as_json(bytes(text), as_json if "string" in types else ALL_TYPES)
        if not value and "string" not in types and (repaired := repair(bytes(text))):
            value = repaired.text if type_of(repaired.value()) in types else b""
            out.slips |= repaired.slips if value else set()
        out.write(value or quoted(bytes(text)))
        return True

    def _text(self, sink: Sink) -> Parsing[bool]:
        """Reads a value. A closing tag belongs to it if it closes a tag in the value and more of the value follows."""
        cursor, fmt, repairs = self._cursor, self._call.fmt, self._call.repairs_markers
        ends = (self._tags.pad + self._end, self._end)
        starts = (marker_parts(self._tags.key)[0], *marker_parts(fmt.tail), *fmt.header_triggers)
        others = (*starts, *(self._newline + one for one in starts), *(end[:-1] for end in ends))
        start, open_tags = cursor.position, 0
        ends_here = partial(self._value_ends_here, start)
        while (yield from _bare_text(cursor, sink, ends, others if repairs else (), ends_here)):
            text, start = cursor.since(start), cursor.position
            open_tags += len(_argument_tag(self._tags).findall(text.replace(CONTROL, b"")))
            closing = next(filter(text.endswith, map(cursor.encode, ends)), b"")
            if not (open_tags and closing and repairs and (yield from cursor.lookahead(self._text_follows(starts)))):
                self._out.has_open_tag |= open_tags > 0
                return True
            sink(closing)
            open_tags -= 1
        return False

    def _text_follows(self, markers: tuple[str, ...]) -> Parsing[bool]:
        yield from self._cursor.skip_space()
        return bool((yield from self._cursor.next_byte())) and not (yield from self._cursor.peek(*markers))

    def _value_ends_here(self, start: int) -> Parsing[bool]:
        """Whether the value from `start` ends here, without a closing tag or with one like `</parameter/>`."""
        cursor = self._cursor
        begins_line = bool((yield from cursor.take(self._newline)))
        if damaged := (yield from cursor.take(self._end[:-1])):
            yield from cursor.span(_REST_OF_TAG)
            yield from cursor.skip_space()
        if not (yield from cursor.lookahead(self._is_new_argument(begins_line))):
            if not (yield from self._call.ends_here()):
                return False
            if not (damaged or (yield from cursor.peek(*marker_parts(self._call.fmt.tail)))):
                self._out.ambiguous = True  # Another call begins here, or the value quotes one.
                return False
        text = cursor.since(start)
        tag = _LAST_TAG.search(text)
        is_unmatched = tag is not None and b"<" + tag[1] not in text[: tag.start()]
        if damaged and not is_unmatched:
            return False
        # An unmatched last tag may be a misspelled closing tag, and an argument's tag in the value may be real.
        self._out.ambiguous |= (is_unmatched and not damaged) or cursor.encode(self._tags.key) in text
        self._out.slips.add("a missing closing marker")
        return True

    def _is_new_argument(self, begins_line: bool) -> Parsing[bool]:
        """Whether an argument's tag comes next. Its key must be new and listed, and it must not be in mid-line."""
        if not (yield from self._cursor.accept(self._tags.key)):
            return False
        key, marker, _ = yield from self._key()
        if begins_line and not marker:  # The tag may be damaged, and so hide an argument.
            self._out.ambiguous |= key.startswith(tuple(self._listed - self._seen))
        is_new = key not in self._seen and (key in self._listed or not self._listed)
        return bool(marker and is_new and (begins_line or not self._pad or (yield from self._cursor.peek(self._pad))))


class QuotedReader(JsonReader):
    """Also accepts plain JSON, so that a grammar can fall back on JSON for any part of a schema."""

    def __init__(self, cursor: Cursor, out: JsonWriter, syntax: Quoted, call: CallContext) -> None:
        super().__init__(cursor, out)
        self._quote = syntax.quote
        self._call = call
        self._listed = sorted(call.tool.listed_keys(), key=len, reverse=True)

    def _space(self, after: str) -> Parsing[bytes]:
        yield from self._cursor.skip_space()
        return b" " if after in (",", ":") else b""

    def _item(self, before: str) -> Parsing[bool]:
        cursor, out = self._cursor, self._out
        if not self._brackets:
            return False
        if self._is_key(before) and not (yield from cursor.peek(self._quote, '"', "'")):
            if not (yield from self._key()):
                return False
            if not (yield from cursor.take("=")):
                return True
            out.slips.add("Python syntax")
            out.write(b": ")
            yield from cursor.skip_space()
            if (yield from cursor.peek("{", "[")):
                return True
            before = ":"
        if (yield from cursor.take(self._quote)):
            return (yield from _bare_string(out, partial(self._text, before == ":" and len(self._brackets) == 1)))
        if (yield from cursor.peek('"', "'")):
            return (yield from super()._item(before))
        if before == ":" and (yield from cursor.lookahead(self._lacks_opening_quote())):
            out.slips.add("a missing opening marker")
            return (yield from _bare_string(out, partial(self._text, False)))
        if word := (yield from cursor.span(SCALAR)):
            if not (value := _as_json(word, ALL_TYPES)):
                out.slips.add("missing quotes")
            out.ambiguous |= not before  # The words of `1 2` would be joined.
            out.write(value or quoted(word))
        return bool(word)

    def _key(self) -> Parsing[bool]:
        """A listed key may hold any character, and may be followed by `=` in place of the colon."""
        cursor, start = self._cursor, self._cursor.position
        if not ((yield from cursor.take(*self._listed)) and (yield from cursor.peek(":", "="))):
            cursor.position = start
            self._out.ambiguous |= b"\n" in (yield from cursor.span(_QUOTED_KEY)).strip()  # It may follow a comment.
        if key := cursor.since(start):
            self._out.write(quoted(key.strip()))
        return bool(key)

    def _lacks_opening_quote(self) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.until((self._quote, "}", self._call.fmt.tail), limit=MAX_LOOKAHEAD)
        return not _QUOTED_MEMBER.search(cursor.since(start)) and (yield from self._is_closing_quote())

    def _is_closing_quote(self) -> Parsing[bool]:
        cursor = self._cursor
        return bool((yield from cursor.take(self._quote)) and (yield from cursor.peek(",", "}")))

    def _text(self, is_argument: bool, sink: Sink) -> Parsing[bool]:
        others = (",", "}") if is_argument and self._call.repairs_markers else ()
        return _bare_text(
            self._cursor, sink, (self._quote,), others, partial(self._value_ends_here, self._cursor.position)
        )

    def _value_ends_here(self, start: int) -> Parsing[bool]:
        """Whether the string from `start` ends here, without its closing quote."""
        if not (yield from self._cursor.lookahead(self._is_after_argument())):
            return False
        text = self._cursor.since(start)
        # An unmatched last quote may stand for the closing marker.
        is_unmatched = (quote := _LAST_QUOTE.search(text)) is not None and text.count(quote[1]) % 2 == 1
        self._out.ambiguous |= is_unmatched or bool(_QUOTED_MEMBER.search(text))
        self._out.slips.add("a missing closing marker")
        return True

    def _is_after_argument(self) -> Parsing[bool]:
        cursor = self._cursor
        if (yield from cursor.take("}")):
            return bool((yield from cursor.peek(self._call.fmt.tail)) and (yield from self._call.ends_here()))
        if not (yield from cursor.take(*(f",{key}:{self._quote}" for key in self._listed))):
            return False
        return (yield from cursor.next_byte()) not in b",}"  # Otherwise that quote closes this string.


def read_keywords(cursor: Cursor, out: JsonWriter, call: CallContext) -> Parsing[bool]:
    """Reads keyword arguments up to the call's tail. A listed key may hold any character."""
    listed = sorted(call.tool.listed_keys(), key=len, reverse=True)
    before = b"{"
    while True:
        yield from cursor.skip_space()
        if (yield from cursor.peek(call.fmt.tail)):
            break
        start = cursor.position
        yield from cursor.take(*listed)
        yield from cursor.span(_KEYWORD)
        if not ((key := cursor.since(start)) and (yield from cursor.accept("="))):
            return False
        out.write(b"%s%s: " % (before, quoted(key)))
        if not (yield from JsonReader(cursor, out).read()):
            return False
        out.write(out.closing)
        before, out.closing = b", ", b""
        yield from cursor.skip_space()
        if not ((yield from cursor.take(",")) or (yield from cursor.peek(call.fmt.tail))):
            return False
    out.slips -= {"Python syntax", "a control character in a string"}  # Templates write both.
    out.closing = b"{}" if before == b"{" else b"}"
    return True


@cache
def _argument_tag(tags: Tags) -> re.Pattern[bytes]:
    """Matches an argument's tag where a real one could be: at either end of a line, or closed on its line."""

    def pattern(marker: str) -> str:
        return r"\s*".join(map(re.escape, marker_parts(marker)))

    values = "|".join(map(pattern, filter(None, (tags.value, tags.json_value, tags.short_value))))
    tag = rf"{pattern(tags.key)}[^<>\n]{{1,{MAX_NAME}}}(?:{values})"
    return re.compile(rf"(?:^|{tags.pad}){tag}|{tag}(?={tags.pad}|[^<\n]*{pattern(tags.end)})".encode())


def _bare_string(out: JsonWriter, read_text: Callable[[Sink], Parsing[bool]]) -> Parsing[bool]:
    out.write(b'"')
    if complete := (yield from read_text(out.write_escaped)):
        out.write(b'"')
    return complete


def _bare_text(
    cursor: Cursor, sink: Sink, ends: tuple[str, ...], others: tuple[str, ...], ends_here: Callable[[], Parsing[bool]]
) -> Parsing[bool]:
    """Consumes text through one of `ends`, or up to one of `others` for which `ends_here` is true."""
    while (yield from cursor.until((*ends, *others), sink)):
        start = cursor.position
        if (yield from cursor.take(*ends)) or (yield from ends_here()):
            return True
        cursor.position = start
        cursor.skip_byte(sink)
    return False


def _as_json(text: bytes, types: frozenset[str]) -> bytes:
    """Returns b"" unless the text is a value of one of the types. Some templates write Python's words."""
    value = PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        if type_of(msgspec.json.decode(value)) in types:
            return value
    return b""
