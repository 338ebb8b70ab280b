"""Parses consecutive tool calls in any `CallFormat`.

A call's last brace is held back until the call has ended as it should. A broken call therefore never parses as JSON.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from stoker.text.arguments import MAX_LOOKAHEAD, MAX_NAME, CallContext, QuotedReader, TagReader, read_keywords
from stoker.text.cursor import Cursor, Parsing
from stoker.text.envelope import EnvelopeReader
from stoker.text.formats import CallFormat, Envelope, Header, Keywords, Quoted, Tags, ToolName, marker_parts
from stoker.text.json_repair import JsonReader, JsonWriter, Slip
from stoker.text.schemas import Tool

_WORD = re.compile(rb"[\w./\x80-\xf4-]*")


class ParserEvent(NamedTuple):
    """A `call` event's data is the tool's name. The `arguments` events that follow belong to that call.

    After them, a `repaired` event lists the call's slips, or an `invalid` one says that its arguments do not parse.
    An `open_tag` event says that one of its values holds an argument's tag that is never closed.
    A `dropped` event's data is a marker that was left out of the content.
    """

    kind: Literal["reasoning", "text", "call", "arguments", "repaired", "invalid", "open_tag", "dropped"]
    data: bytes
    id: bytes = b""  # if the model gave the call one


Emit = Callable[[ParserEvent], object]


class CallParser:
    """Emits nothing until a tool's name is complete, because until then the text may be content."""

    def __init__(
        self, cursor: Cursor, fmt: CallFormat, tools: Mapping[str, Tool], *, repairs_markers: bool, single: bool
    ) -> None:
        self._cursor = cursor
        self._fmt = fmt
        self._tools = tools
        self._names = sorted(tools, key=len, reverse=True)
        self._repairs_markers = repairs_markers
        self._single = single
        self._emit: Emit = len
        self._out = JsonWriter()
        self._tool: Tool | None = None  # set once the current call has been emitted
        self._count = 0
        # True once a repair has found a call where the grammar saw text. The grammar may not enforce later calls.
        self._left_grammar = False
        self.complete = True  # whether the last call was valid

    def read(self, emit: Emit) -> Parsing[bool]:
        """Returns whether there was a call. If not, the cursor stays where that became clear."""
        cursor, fmt = self._cursor, self._fmt
        if (yield from cursor.accept(fmt.start)):
            return (yield from self._calls(emit, fmt, set()))
        if not (self._repairs_markers and (yield from cursor.accept(fmt.triggers[0]))):
            return False
        return (yield from self._calls(emit, fmt, {"a missing opening marker"}))  # It lacks the `[` of a list.

    def read_unopened(self, emit: Emit, fmt: CallFormat, *, begins_line: bool) -> Parsing[bool]:
        """Like `read`, for calls of offered tools in `fmt`, which is the format without its trigger."""
        cursor, start, count = self._cursor, self._cursor.position, self._count
        is_json = isinstance(fmt.arguments, Envelope)
        openings = fmt.triggers or (["{"] if is_json else self._names)
        if not ((yield from cursor.peek(*openings)) and (yield from cursor.accept(fmt.start))):
            return False
        # JSON may be an answer, and a call in mid-line may be prose. Only the closing marker makes these calls.
        needs_closing = is_json or not begins_line
        held: list[ParserEvent] = []
        found = yield from self._calls(held.append if needs_closing else emit, fmt, {"a missing opening marker"})
        if needs_closing and not cursor.since(start).endswith(cursor.encode(marker_parts(fmt.end or fmt.tail)[-1])):
            self._count = count
            return False
        for event in held:
            emit(event)
        self._left_grammar |= found and not (self._tool and self._tool.strict)
        return found

    def _calls(self, emit: Emit, fmt: CallFormat, slips: set[Slip]) -> Parsing[bool]:
        cursor = self._cursor
        self._emit = emit
        if not (yield from self._call(fmt, slips)):
            return False
        while fmt.parallel:
            end = cursor.position
            yield from cursor.close(fmt.separator.strip())
            if not (yield from self._call(fmt, slips)):
                cursor.position = end
                break
        yield from cursor.close(fmt.separator.strip() + " " + fmt.end)
        return True

    def _call(self, fmt: CallFormat, slips: set[Slip]) -> Parsing[bool]:
        cursor, syntax = self._cursor, fmt.arguments
        self._out, self._tool = JsonWriter(), None
        self._out.slips |= slips
        if (self._single and self._count) or not (call := (yield from self._any_header(fmt.headers))):
            return False
        unopened = fmt is not self._fmt
        if not self._is_offered(call) and call.data.startswith((b'"', b"'")):
            call = call._replace(data=call.data[1:-1])
            self._out.slips.add("extra quotes")
        if isinstance(syntax, Envelope):
            complete = yield from self._envelope(call, bare=unopened or not fmt.triggers)
        elif unopened and not (self._is_offered(call) and (yield from self._arguments_follow())):
            return False
        else:
            complete = self._open(call) and (yield from self._arguments(self._tool_named(call)))
        if self._tool is None:
            return False
        if complete and not isinstance(syntax, Tags | Keywords):
            yield from self._skip_extra_brackets()
            self._out.ambiguous |= yield from cursor.lookahead(self._more_json_follows())
        yield from cursor.close(fmt.tail)
        if complete and isinstance(syntax, Tags):
            self._out.ambiguous |= yield from cursor.lookahead(self._more_tags_follow(syntax))
        elif complete and isinstance(syntax, Keywords):
            self._out.ambiguous |= not (yield from cursor.lookahead(self._list_goes_on(fmt)))
        yield from self._close(self._tool, complete)
        return True

    def _envelope(self, call: ParserEvent, *, bare: bool) -> Parsing[bool]:
        cursor = self._cursor
        if fenced := not bare and (yield from cursor.accept("```")):
            yield from cursor.take("json")
            self._out.slips.add("a code fence")
        reader = EnvelopeReader(cursor, self._out, self._fmt, self._tools)
        complete = yield from reader.read(lambda name: self._open(call._replace(data=name.encode())), bare=bare)
        if fenced and self._tool is not None:
            yield from cursor.close("```")
        return complete

    def _any_header(self, headers: tuple[Header, ...]) -> Parsing[ParserEvent | None]:
        start = self._cursor.position
        for header in headers:
            self._cursor.position = start
            if call := (yield from self._header(header)):
                return call
        return None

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
                # Filler ends before arguments or another call. Harmony's filler can contain its own triggers.
                triggers = self._fmt.header_triggers if self._fmt.unopened else ()
                ends = (marker_parts(str(header[index + 1]))[0], "{", *triggers)
                if not (yield from cursor.until(ends, limit=MAX_NAME)):
                    cursor.position = start
                    return None
                call = call._replace(id=cursor.since(start)) if part.is_id else call
        return call

    def _name(self, is_last: bool) -> Parsing[bytes]:
        cursor = self._cursor
        yield from cursor.skip_space()
        start = cursor.position
        quote = None if (yield from cursor.peek(*self._names)) else (yield from cursor.take('"', "'"))
        yield from cursor.take(*self._names)  # these may hold any character
        yield from cursor.span(_WORD)
        if quote and not (cursor.position > start + 1 and (yield from cursor.take(quote))):
            return b""
        name, end = cursor.since(start), cursor.position
        if is_last:  # only what follows distinguishes a name from prose
            follows = yield from self._arguments_follow()
            known = name.decode(errors="replace") in self._tools and end < len(cursor.data)
            name = name if known or follows else b""
        return name

    def _is_offered(self, call: ParserEvent) -> bool:
        return call.data.decode(errors="replace") in self._tools

    def _tool_named(self, call: ParserEvent) -> Tool:
        return self._tools.get(call.data.decode(errors="replace"), Tool({}))

    def _arguments_follow(self) -> Parsing[bool]:
        syntax = self._fmt.arguments
        if isinstance(syntax, Keywords):  # The header includes their opening parenthesis.
            return True
        openings = (syntax.key, self._fmt.tail) if isinstance(syntax, Tags) else ("{",)
        yield from self._cursor.skip_space()
        return bool((yield from self._cursor.peek(*(marker_parts(marker)[0] for marker in openings))))

    def _open(self, call: ParserEvent) -> bool:
        """Emits the call's name. Returns False instead if the tool is strict and no grammar has enforced the call."""
        tool = self._tool_named(call)
        enforced_slips = {"a missing opening marker"} if self._fmt.has_name_tag else set()
        if tool.strict and (self._left_grammar or self._out.slips - enforced_slips):
            return False
        self._tool = tool
        self._count += 1
        self._emit(call)
        self._out.sink = self._send
        self._send(bytes(self._out.streamed))  # Arguments may precede the name.
        return True

    def _send(self, data: bytes) -> None:
        if data:
            self._emit(ParserEvent("arguments", data))

    def _arguments(self, tool: Tool) -> Parsing[bool]:
        cursor, out, syntax = self._cursor, self._out, self._fmt.arguments
        call = CallContext(self._fmt, tool, self._repairs_markers and not tool.strict, self._call_ends_here)
        if isinstance(syntax, Tags):
            return (yield from TagReader(cursor, out, syntax, call).read())
        if isinstance(syntax, Keywords):
            return (yield from read_keywords(cursor, out, call))
        reader = QuotedReader(cursor, out, syntax, call) if isinstance(syntax, Quoted) else JsonReader(cursor, out)
        if (yield from reader.read()):
            return True
        # At the end of the reply, a number or a word may be only the start of one.
        is_last = not ((yield from cursor.next_byte()) or cursor.cut) and out.streamed.rstrip()[-1:] in b'"]}'
        if not (is_last or (yield from cursor.peek(*marker_parts(self._fmt.tail)))):
            return False
        out.closing = b"}" if out.streamed else b"{}"
        out.slips.add("a missing brace")
        return True

    def _call_ends_here(self) -> Parsing[bool]:
        """Whether only closing markers come next, and then the end of the reply or another call."""
        return self._cursor.lookahead(self._read_to_next_call())

    def _read_to_next_call(self) -> Parsing[bool]:
        cursor, fmt, syntax = self._cursor, self._fmt, self._fmt.arguments
        assert isinstance(syntax, Tags | Quoted)
        opening, closing = (syntax.key, syntax.end.strip()) if isinstance(syntax, Tags) else ("{", syntax.quote)
        has_tail = yield from cursor.peek(*marker_parts(fmt.tail))
        yield from cursor.close(f"{fmt.tail} {fmt.end}")
        yield from cursor.skip_space()
        if not (yield from cursor.next_byte()):
            return not cursor.cut
        if has_tail:
            yield from cursor.until((*fmt.header_triggers, closing, has_tail), limit=MAX_LOOKAHEAD)
        call = yield from self._any_header((*fmt.headers, *(fmt.unopened.headers if fmt.unopened else ())))
        if not (call and (has_tail or self._is_offered(call)) and (yield from self._arguments_follow())):
            return False
        # If a value closes before another opens, then that call was only quoted in the value.
        yield from cursor.until((opening, closing), limit=MAX_LOOKAHEAD)
        found = bool((yield from cursor.peek(opening))) or not ((yield from cursor.next_byte()) or cursor.cut)
        self._left_grammar |= found
        return found

    def _more_tags_follow(self, tags: Tags) -> Parsing[bool]:
        """Whether an argument's tag follows the call, as when a value has quoted the call's closing markers."""
        cursor, fmt, inner = self._cursor, self._fmt, (tags.key, tags.end.strip())
        yield from cursor.skip_space()
        if fmt.unopened and (yield from cursor.lookahead(self._any_header(fmt.unopened.headers))):
            return False
        yield from cursor.until((*inner, *fmt.header_triggers), limit=MAX_LOOKAHEAD)
        return bool((yield from cursor.peek(*inner)))

    def _list_goes_on(self, fmt: CallFormat) -> Parsing[bool]:
        """Whether another call or the end of the calls follows. If not, a stray quote may have ended this one early."""
        cursor = self._cursor
        yield from cursor.close(fmt.separator.strip())
        yield from cursor.skip_space()
        if not (yield from cursor.next_byte()) or (yield from cursor.peek(*marker_parts(fmt.end))):
            return True
        return bool((yield from self._any_header(fmt.headers))) or (cursor.cut and not (yield from cursor.next_byte()))

    def _skip_extra_brackets(self) -> Parsing[None]:
        cursor = self._cursor
        while (yield from cursor.accept("}")) or (self._fmt.end[:1] != "]" and (yield from cursor.accept("]"))):
            self._out.slips.add("an extra bracket")

    def _more_json_follows(self) -> Parsing[bool]:
        """Whether more JSON follows the call, as when a stray quote or brace has ended it too early."""
        cursor, fmt = self._cursor, self._fmt
        markers = (fmt.start, fmt.tail, fmt.end, *(str(part) for head in fmt.headers for part in head))
        ends = [part for marker in markers for part in marker_parts(marker)[:1] if part[0] in "<[]`"]
        ends += ["{"] * isinstance(fmt.arguments, Envelope)
        if (yield from cursor.accept(",")):
            yield from cursor.skip_space()
            return bool((yield from cursor.next_byte())) and not (yield from cursor.peek(*ends))
        if (yield from cursor.accept('"')) or (fmt.tail and (yield from cursor.next_byte()).isalnum()):
            return True
        yield from cursor.until(("}", *ends), limit=MAX_LOOKAHEAD)
        return bool((yield from cursor.peek("}")))

    def _close(self, tool: Tool, complete: bool) -> Parsing[None]:
        """Sends the last brace if the arguments are unambiguous. A strict tool's are, since a grammar enforced them."""
        cursor, out = self._cursor, self._out
        arguments = None
        with suppress(ValueError):
            arguments = out.value() if complete else None
        if isinstance(arguments, dict) and "a missing brace" in out.slips:
            # The brace may have belonged elsewhere, or more may be missing.
            fits = tool.required_keys() <= arguments.keys() <= (tool.listed_keys() or arguments.keys())
            out.ambiguous |= not fits or tool.may_be_misnested(arguments)
        # The part of a call that was cut off could have shown a repair to be wrong.
        is_cut = not (yield from cursor.next_byte()) and cursor.cut
        self.complete = (
            isinstance(arguments, dict) and (tool.strict or not out.ambiguous) and not (is_cut and out.slips)
        )
        if self.complete:
            self._send(out.closing)
            if out.slips:
                self._emit(ParserEvent("repaired", ", ".join(sorted(out.slips)).encode()))
            if out.has_open_tag:
                self._emit(ParserEvent("open_tag", b""))
        elif not is_cut:
            self._send(b"" if out.streamed else b"{")  # Clients take an empty text for an empty object.
            self._emit(ParserEvent("invalid", b""))
