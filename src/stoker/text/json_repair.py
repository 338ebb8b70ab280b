"""Streams the JSON that a model writes, and repairs slips: mistakes that have only one reasonable reading.

Everything else is copied byte for byte, so valid JSON is unchanged and any other mistake leaves the result invalid.
"""

import json
import re
from contextlib import suppress
from typing import Any, Literal

from stoker.text.cursor import Cursor, Parsing, Sink

Slip = Literal[
    "a missing opening marker",
    "a missing closing marker",
    "a missing brace",
    "an extra bracket",
    "a trailing comma",
    "missing quotes",
    "extra quotes",
    "a code fence",
    "Python syntax",
    "a control character in a string",
    "an invalid escape",
    "arguments in a string",
]

PYTHON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}
SCALAR = re.compile(rb"[\w.+-]*")
_BARE_KEY = re.compile(rb"[\w$.\x80-\xf4-]*")
_IN_STRING = {'"': re.compile(rb'[^"\\\x00-\x1f]*'), "'": re.compile(rb"""[^'"\\\x00-\x1f]*""")}
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_JSON_ESCAPES = b"\\/bfnrtu"
# Before these, a backslash is literal, as in regexes and Windows paths. In \x1b or \$, it may be meant as an escape.
_AFTER_LITERAL_BACKSLASH = re.compile(rb"[^\W0_x]|[ .()\[\]{}+*?|^-]")


class JsonWriter:
    """Collects one value. Its last bracket is not streamed, so that a value which proves wrong can stay unclosed."""

    def __init__(self, sink: Sink = len) -> None:
        self.sink = sink
        self.streamed = bytearray()
        self.closing = b""
        self.slips: set[Slip] = set()
        self.ambiguous = False  # the model may have meant another value
        self.has_open_tag = False  # a string holds an argument's tag, so its own closing tag may be missing

    @property
    def text(self) -> bytes:
        return bytes(self.streamed) + self.closing

    def write(self, data: bytes) -> None:
        self.streamed += data
        self.sink(data)

    def write_escaped(self, text: bytes) -> None:
        self.write(escape(text))

    def value(self) -> Any:
        """Raises ValueError unless the text is JSON. Sets `ambiguous` if a key has two different values."""

        def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            members = dict(pairs)
            self.ambiguous |= len(members) < len(pairs) and any(members[key] != value for key, value in pairs)
            return members

        try:
            # `int` refuses the constants, such as NaN, that only Python accepts.
            return json.loads(self.text.decode(errors="replace"), object_pairs_hook=as_dict, parse_constant=int)
        except RecursionError:
            raise ValueError("the value is too deep") from None


class JsonReader:
    def __init__(self, cursor: Cursor, out: JsonWriter) -> None:
        self._cursor = cursor
        self._out = out
        self._brackets: list[str] = []

    def read(self) -> Parsing[bool]:
        """Copies one value, and returns whether it found the value's end. It validates nothing."""
        cursor, out, brackets = self._cursor, self._out, self._brackets
        yield from cursor.skip_space()
        before = ":"  # the last punctuation, or "" after anything else
        while True:
            char = (yield from cursor.take(*("{[]},:" if brackets else "{["))) or ""
            if char in ("{", "["):
                brackets.append(char)
            elif char in ("}", "]"):
                brackets.pop()
            elif not char and not (yield from self._item(before)):
                return False
            if not brackets:
                out.closing = char.encode()
                return True
            if char != ",":
                out.write(char.encode())
            space = yield from self._space(char)
            if char == "," and before in ("", "}", "]") and (yield from cursor.peek("}", "]")):
                out.slips.add("a trailing comma")
            else:
                out.write(b"," * (char == ",") + space)
            before = char

    def _space(self, after: str) -> Parsing[bytes]:
        return self._cursor.skip_space()

    def _is_key(self, before: str) -> bool:
        return before in ("{", ",") and self._brackets[-1] == "{"

    def _item(self, before: str) -> Parsing[bool]:
        """Copies a key, a string or a scalar. Returns False at a marker or the end of the reply."""
        cursor, out = self._cursor, self._out
        if quote := (yield from cursor.take(*("\"'" if before in ("{", "[", ",", ":") else '"'))):
            return (yield from self._string(quote))
        char = yield from cursor.next_byte()
        if char in b"<`\xff":
            return False
        if self._is_key(before) and (key := (yield from cursor.span(_BARE_KEY))):
            out.slips.add("missing quotes")
            out.write(quoted(key))
        elif char.isupper():
            word = yield from cursor.span(SCALAR)
            out.slips.add("Python syntax")
            out.write(PYTHON_WORDS.get(word, word))
        elif not (yield from cursor.span(SCALAR, out.write)):
            cursor.skip_byte(out.write)
        return True

    def _string(self, quote: str) -> Parsing[bool]:
        cursor, out, start = self._cursor, self._out, self._cursor.position
        escapes = set()
        if quote == "'":
            out.slips.add("Python syntax")
        out.write(b'"')
        while True:
            yield from cursor.span(_IN_STRING[quote], out.write)
            if (yield from cursor.take(quote)):
                break
            if (yield from cursor.take("\\")):
                escapes.add((yield from self._escape(quote)))
            elif char := (yield from cursor.next_byte()):
                if char != b'"':
                    out.slips.add("a control character in a string")
                cursor.skip_byte(out.write_escaped)
            else:
                return False
        out.write(b'"')
        # The \n in "C:\dir\new" may be a backslash too, and the \' in "f('it\'s')" may belong to the code.
        text = cursor.since(start)
        out.ambiguous |= {"literal", "json"} <= escapes or (quote == '"' and 0 < text.count(b"\\'") < text.count(b"'"))
        return True

    def _escape(self, quote: str) -> Parsing[Literal["json", "literal", "quote", "unknown"]]:
        """Copies what follows a backslash, and returns how it was read."""
        cursor, out = self._cursor, self._out
        if found := (yield from cursor.take('"', "'")):
            if found == "'" != quote:
                out.slips.add("an invalid escape")
            out.write_escaped(found.encode())
            return "quote"
        char = yield from cursor.next_byte()
        if char and char in _JSON_ESCAPES:
            out.write(b"\\")
            cursor.skip_byte(out.write)
            return "json"
        if _AFTER_LITERAL_BACKSLASH.match(char) and not (yield from cursor.peek("U000")):
            out.slips.add("an invalid escape")
            out.write(b"\\\\")
            return "literal"
        out.write(b"\\")
        out.ambiguous = True
        return "unknown"


def repair(text: bytes) -> JsonWriter | None:
    """Returns None unless all of `text` is one value, with one reasonable reading."""
    cursor, out = Cursor(frozenset()), JsonWriter()
    cursor.data += text.strip()
    cursor.ended = True
    next(JsonReader(cursor, out).read(), None)
    with suppress(ValueError):
        out.value()
        if cursor.position == len(cursor.data) and not out.ambiguous:
            return out
    return None


def escape(text: bytes) -> bytes:
    return _NEEDS_ESCAPE.sub(lambda match: json.dumps(match[0].decode())[1:-1].encode(), text)


def quoted(text: bytes) -> bytes:
    return b'"%s"' % escape(text)
