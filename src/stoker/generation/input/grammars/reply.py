"""Combines reasoning, tool calls and a constraint on the content into the one grammar that the engine enforces."""

import json
from collections.abc import Mapping

from stoker.errors import RequestError
from stoker.generation.input.grammars.arguments import arguments, closed
from stoker.generation.input.grammars.schemas import CheckedLark, UnenforceableError, check_schema, extract
from stoker.generation.request.types import Chat, Constraint, Request
from stoker.protocol.compilation import LimitError, check_length, to_lark
from stoker.protocol.lark import ANYTHING, escape
from stoker.protocol.request import Grammar
from stoker.text.calls import ENVELOPE_KEYS
from stoker.text.formats import CallFormat, Envelope, Filler, Header, ToolName, marker_parts
from stoker.text.parser import ParserConfig
from stoker.text.schemas import Tool, branches, types_of

_NEWLINES = r"/\n{1,2}/?"


def reply_grammar(request: Request, config: ParserConfig, controls: Mapping[str, int]) -> Grammar | None:
    """Returns None if there is nothing to enforce. `controls` maps the names of control tokens to their ids."""
    try:
        grammar = _grammar(request, config, controls)
        check_length(len(grammar.text) if grammar else 0)
    except (UnenforceableError, LimitError) as error:
        param = request.constraint.param if request.constraint else "tools"
        code = "invalid_grammar" if isinstance(error, LimitError) else "invalid_value"
        raise RequestError(f"Invalid {param}: {error}", param=param, code=code) from None
    return grammar


def _grammar(request: Request, config: ParserConfig, controls: Mapping[str, int]) -> Grammar | None:
    chat = request.prompt
    constraint = request.constraint
    if constraint and constraint.kind == "json_schema":
        check_schema(constraint.value)
    if constraint and config.continued and config.start == "after":
        raise RequestError(f"{constraint.param} cannot apply to a message that is continued", param=constraint.param)
    if isinstance(chat, Chat):
        reasoning = config.reasoning
        has_reasoning = reasoning and (config.start != "after" or reasoning.content_prefix)
        if _restricts_calls(chat, config) or (constraint and (has_reasoning or config.calls)):
            return Grammar("ebnf", _ReplyGrammar(chat, constraint, config, CheckedLark(controls)).source())
    if constraint is None:
        return None
    if constraint.kind == "json_schema":
        return Grammar("json_schema", json.dumps(constraint.value))
    return Grammar("ebnf", constraint.value) if constraint.kind == "grammar" else Grammar("regex", _regex(constraint))


def _restricts_calls(chat: Chat, config: ParserConfig) -> bool:
    if not config.calls:
        return False
    strict = any(tool.strict for tool in config.tools.values())
    return strict or chat.tool_choice == "required" or (config.calls.parallel and not chat.parallel_tool_calls)


def _regex(constraint: Constraint) -> str:
    check_length(sum(map(len, constraint.value)) if constraint.kind == "choice" else len(constraint.value))
    return "|".join(map(escape, constraint.value)) if constraint.kind == "choice" else constraint.value


class _ReplyGrammar:
    def __init__(self, chat: Chat, constraint: Constraint | None, config: ParserConfig, lark: CheckedLark) -> None:
        self._chat = chat
        self._constraint = constraint
        self._config = config
        self._lark = lark
        self._required = chat.tool_choice == "required"

    def source(self) -> str:
        lark, config = self._lark, self._config
        fmt = config.reasoning
        if not fmt or config.start == "after":
            return lark.source(self._answer([]))
        reasoning = f"{lark.text_through(fmt.close)} {lark.marker(fmt.after_close + config.after_reasoning)}"
        reasoned = f"{reasoning} {self._answer([])}"
        if config.start == "inside":
            return lark.source(reasoned)
        # The parser takes a reply that begins with the marker as reasoning, so free text must not.
        excluded = [rf"\s*{escape(fmt.open)}{ANYTHING}"] if lark.is_plain(fmt.open) else []
        if fmt.content_prefix:
            opening = lark.marker(fmt.open)
        elif self._required or self._constraint:
            opening = f"{_NEWLINES} {lark.marker(fmt.open)}"
        else:
            opening = lark.text_through(fmt.open, r"\s*")
        return lark.source(f"{opening} {reasoned} | {self._answer(excluded)}")

    def _answer(self, unless: list[str]) -> str:
        """Matches content or tool calls. Free text must not match any pattern in `unless`."""
        lark, config, calls = self._lark, self._config, self._config.calls
        header = config.reasoning.content_prefix if config.reasoning else ""
        begun = config.continued and config.start == "after"
        options = []
        if self._required or self._constraint or header:
            if calls:
                options.append(f"{'' if header else _NEWLINES} {self._calls(calls)}")
        elif calls and calls.triggers:
            options.append(
                f"{lark.text_through(calls.triggers[0], unless=unless)} {self._calls(calls, calls.triggers[0])}"
            )
        elif calls:
            options.append(self._calls(calls))
        if not self._required:
            content = self._constrained(self._constraint) if self._constraint else self._free_text(unless)
            options.append(f"{'' if begun else lark.marker(header)} {content}")
        return lark.either(*options)

    def _free_text(self, unless: list[str]) -> str:
        """Matches any text that the parser would not read as a tool call."""
        lark, calls = self._lark, self._config.calls
        if calls and not calls.triggers:
            unless = [*unless, rf'\s*\{{\s*"({"|".join(ENVELOPE_KEYS)})"{ANYTHING}']
        elif calls and len(calls.triggers) > 1:  # A single trigger is lazy, so it ends the text by itself.
            before_name = sorted({escape(marker_parts(str(head[0]))[-1]) for head in calls.headers})
            unless = [*unless, f"{ANYTHING}({'|'.join(before_name)}){ANYTHING}"]
        return lark.terminal(ANYTHING, unless)

    def _constrained(self, constraint: Constraint) -> str:
        from llguidance import regex_to_lark

        if constraint.kind == "json_schema":
            return self._lark.json(constraint.value)
        if constraint.kind != "grammar":
            return self._lark.terminal(regex_to_lark(_regex(constraint), "") or "(?:)")  # `//` would be a comment.
        try:
            return self._lark.rule(f"%lark {{\n{to_lark(constraint.value)}\n}}")
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise RequestError(f"Invalid {constraint.param}: {reason}", param=constraint.param) from None

    def _calls(self, fmt: CallFormat, written: str = "") -> str:
        """Matches the tool calls. The text before them has already matched their start, `written`."""
        lark, chat = self._lark, self._chat
        first = self._call(fmt, "" if fmt.start else written)
        many = fmt.parallel and chat.parallel_tool_calls and not chat.named_tool
        more = f"({lark.text(fmt.separator)} {self._call(fmt, '')})*" if many else ""
        return f"{lark.marker(fmt.start.removeprefix(written))} {first} {more} {lark.marker(fmt.end)}"

    def _call(self, fmt: CallFormat, written: str) -> str:
        options = []
        for name, tool in self._config.tools.items():
            if self._chat.named_tool in (None, name):
                try:
                    body = self._body(fmt, name, tool)
                except UnenforceableError as error:
                    raise RequestError(f"Invalid tools: strict tool {name!r}: {error}", param="tools") from None
                options += [f"{self._head(head, name, written)} {body}" for head in fmt.headers]
        return f"{self._lark.either(*options)} {self._lark.marker(fmt.tail)}"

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

    def _body(self, fmt: CallFormat, name: str, tool: Tool) -> str:
        # A schema's grammar fixes the order of keys, so it applies only to a strict tool or a required call.
        lark = self._lark
        by_schema = tool.strict or self._required
        if by_schema and not any("object" in types_of(one) for one in branches(tool.parameters, tool.parameters)):
            if tool.strict:
                raise UnenforceableError("'type' at #: arguments must be an object")
            by_schema = False
        inner = arguments(lark, fmt, tool, by_schema=by_schema)
        if not isinstance(fmt.arguments, Envelope):
            return inner
        key = fmt.arguments.key
        if self._constraint and not (fmt.triggers or self._required):
            # The call begins like a JSON answer, and llguidance can match only another JSON schema in parallel.
            schema = closed(tool.parameters) if tool.strict else {"type": "object"}
            envelope = {"properties": {"name": {"const": name}, key: schema}, "required": ["name", key]}
            return lark.json(extract(closed(envelope), schema))
        opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
        return f'{lark.text(opening)} {inner} "}}"'
