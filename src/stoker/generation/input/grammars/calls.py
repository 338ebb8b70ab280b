"""Writes the grammar of a reply's tool calls."""

import json
from functools import cached_property

from stoker.errors import RequestError
from stoker.generation.input.grammars.adaptation import adapt_schema, warn_unenforced
from stoker.generation.input.grammars.arguments import custom_arguments, free_arguments, free_keywords, schema_arguments
from stoker.generation.input.grammars.custom import GrammarChecker
from stoker.generation.input.grammars.schemas import CheckedLark, UnenforceableError, extract
from stoker.generation.request.types import GRAMMAR_KEY, Chat
from stoker.protocol.lark import ANYTHING, SPACE, escape
from stoker.request_warnings import warn
from stoker.text.envelope import ARGUMENT_KEYS
from stoker.text.formats import CallFormat, Envelope, Filler, Header, Keywords, Quoted, Tags, ToolName, marker_parts
from stoker.text.parser import ParserConfig
from stoker.text.schemas import Schema, Tool, branches, types_of

_OBJECT = {"type": "object"}


class CallGrammar:
    """Enforces a tool's schema only if the tool is strict or a call is required, since that fixes the keys' order."""

    def __init__(self, lark: CheckedLark, chat: Chat, config: ParserConfig, fmt: CallFormat) -> None:
        self._lark = lark
        self._fmt = fmt
        self._required = chat.tool_choice == "required"
        self._allows_text = not (self._required or config.constrained)  # before and after the calls
        # A call without a trigger begins like a JSON answer. llguidance can follow both only if both are JSON schemas.
        self._beside_json = config.constrained and not (fmt.triggers or self._required)
        functions = (tool["function"] for tool in chat.tools or ())
        self._grammars = {one["name"]: one[GRAMMAR_KEY] for one in functions if isinstance(one.get(GRAMMAR_KEY), str)}
        self._checker = GrammarChecker()
        self.triggers, self.header_triggers = fmt.triggers, fmt.header_triggers
        self.opening = fmt.start or "".join(map(str, fmt.headers[0][:1]))  # the fixed text that begins the calls
        self.parallel = fmt.parallel and chat.parallel_tool_calls and not chat.named_tool
        tools = {name: tool for name, tool in config.tools.items() if chat.named_tool in (None, name)}
        self._strict = [name for name, tool in tools.items() if tool.strict]
        self._bodies = {name: self._body(name, tool) for name, tool in tools.items()}

    def after(self, written: str) -> str:
        """Matches the rest of the calls, after their first part `written`."""
        lark, fmt = self._lark, self._fmt
        first = self._call("" if fmt.start else written)
        # In free text, a call with a trigger of its own can follow any text, and so needs no separator.
        more = (
            f"({lark.text(fmt.separator)} {self._call('')})*"
            if self.parallel and (fmt.start or not self._allows_text)
            else ""
        )
        return f"{lark.marker(fmt.start.removeprefix(written))} {first} {more} {lark.marker(fmt.end)}"

    def unopened(self) -> list[str]:
        """Matches text and then a strict tool's call without its trigger, such as `<function=NAME>` alone."""
        lark, fmt = self._lark, self._fmt.unopened
        if not (fmt and self._fmt.has_name_tag):
            return []
        before, _, after = map(str, fmt.headers[0])
        end = after.rstrip()
        heads = {name: rf"{ANYTHING}{escape(before)}\s*{escape(name)}\s*" for name in self._strict}
        rest = lark.text(after.removeprefix(end))
        return [f"{lark.text_through(end, head)} {rest} {self._bodies[name]}" for name, head in heads.items()]

    def _call(self, written: str) -> str:
        heads, bodies = self._fmt.headers, self._bodies.items()
        return self._lark.either(
            *(f"{self._head(one, name, written)} {body}" for name, body in bodies for one in heads)
        )

    def _head(self, head: Header, name: str, written: str) -> str:
        lark = self._lark
        parts = []
        for index, part in enumerate(head):
            if isinstance(part, ToolName):
                parts.append(lark.text(name))
            elif isinstance(part, Filler):
                parts.append(lark.terminal(part.pattern))
            else:
                parts.append(lark.marker(part if index else part.removeprefix(written)))
        return " ".join(parts)

    def _body(self, name: str, tool: Tool) -> str:
        """Matches the rest of a call after its header. A tool that cannot be enforced takes any arguments."""
        try:
            if name in self._grammars:
                return self._custom_body(name, tool)
            if tool.strict or self._required:
                return self._schema_body(name, tool)
        except UnenforceableError as error:
            if tool.strict and name not in self._grammars:
                raise RequestError(f"Invalid tools: strict tool {name!r}: {error}", param="tools") from None
            warn("unenforced_constraint", "tools", f"The arguments of tool {name!r} are not constrained: {error}")
        if self._required or self._beside_json:
            return self._schema_body(name, Tool(_OBJECT))
        if isinstance(self._fmt.arguments, Tags | Quoted):
            return free_arguments(self._lark, self._fmt, self._fmt.arguments, self._strict_headers)
        if isinstance(self._fmt.arguments, Keywords):
            return self._enclose(name, free_keywords(self._lark))
        return self._enclose(name, self._lark.free_json_object())

    @cached_property
    def _strict_headers(self) -> list[str]:
        """Patterns for a string that holds a strict tool's header. The parser could read an unenforced call in it."""
        parts = marker_parts(str(self._fmt.headers[0][0]))
        parts = parts[1:] if parts[0] in self.triggers and len(parts) > 1 else parts  # It may lack its trigger.
        header = r"\s*".join([*map(escape, parts), f"({'|'.join(map(escape, self._strict))})"])
        return [f"{ANYTHING}{header}{ANYTHING}"] if self._strict else []

    def _custom_body(self, name: str, tool: Tool) -> str:
        if self._beside_json:
            raise UnenforceableError("this model's calls cannot follow a grammar beside a constraint on the content")
        if not isinstance(keys := tool.parameters.get("required"), list) or len(keys) != 1:
            raise UnenforceableError("a grammar needs exactly one required parameter")
        if fault := self._checker.fault(definition := self._grammars[name]):
            raise UnenforceableError(fault)
        return self._enclose(name, custom_arguments(self._lark, self._fmt, str(keys[0]), definition))

    def _schema_body(self, name: str, tool: Tool) -> str:
        if not any("object" in types_of(one) for one in branches(tool.parameters, tool.parameters)):
            raise UnenforceableError("'type' at #: arguments must be an object")
        schema, unenforced = adapt_schema(self._lark, _OBJECT | tool.parameters, strict=tool.strict)
        if self._beside_json and isinstance(self._fmt.arguments, Envelope):
            body = self._lark.json(extract(_envelope_schema(name, self._fmt.arguments.key, schema), schema))
        else:
            arguments, skipped = schema_arguments(self._lark, self._fmt, Tool(schema, tool.strict))
            body, unenforced = self._enclose(name, arguments), unenforced + skipped
        warn_unenforced("tools", f"tool {name!r}", unenforced)
        return body

    def _enclose(self, name: str, arguments: str) -> str:
        """Adds the call's tail, and its envelope if the format has one."""
        lark, syntax = self._lark, self._fmt.arguments
        tail = lark.marker(self._fmt.tail)
        if not isinstance(syntax, Envelope):
            return f"{arguments} {tail}"
        quoted = json.dumps(name, ensure_ascii=False)
        if self.triggers or not self._allows_text:
            opening = lark.text(f'{{"name": {quoted}, "{syntax.key}": ')
        else:  # Without a trigger, only the first key tells a call from text, so each usual opening is allowed.
            kind, key = f'("type":{SPACE}"function",{SPACE})?', f'"({"|".join(ARGUMENT_KEYS)})":'
            opening = lark.terminal(SPACE.join(["", r"\{", f'{kind}"name":', f"{escape(quoted)},", key, ""]))
        return f'{opening} {arguments} "}}" {tail}'


def _envelope_schema(name: str, key: str, arguments: Schema) -> Schema:
    properties = {"name": {"const": name}, key: arguments}
    return _OBJECT | {"properties": properties, "required": list(properties), "additionalProperties": False}
