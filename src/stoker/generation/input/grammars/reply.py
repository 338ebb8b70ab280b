"""Combines reasoning, tool calls and a constraint on the content into the one grammar that the engine enforces."""

import json
from collections.abc import Mapping

from msgspec.structs import replace

from stoker.errors import RequestError
from stoker.generation.input.grammars.adaptation import adapt_schema, warn_unenforced
from stoker.generation.input.grammars.calls import CallGrammar
from stoker.generation.input.grammars.schemas import CheckedLark, UnenforceableError
from stoker.generation.request.types import Chat, Constraint, Request
from stoker.protocol.compilation import LimitError, check_length, to_lark
from stoker.protocol.lark import ANYTHING, escape
from stoker.protocol.request import Grammar
from stoker.text.envelope import ENVELOPE_KEYS
from stoker.text.formats import ReasoningFormat, marker_parts
from stoker.text.parser import ParserConfig

_NEWLINES = r"/\n{1,2}/?"
_END_OF_CODE = r"/`[ \n.,;:)]/"  # A trigger that ends a span of Markdown code begins no call.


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
    lark = CheckedLark(controls)
    if constraint and constraint.kind == "json_schema":
        schema, unenforced = adapt_schema(lark, constraint.value, strict=constraint.strict)
        warn_unenforced(constraint.param, "the schema", unenforced)
        constraint = replace(constraint, value=schema)
    if constraint and config.continued and config.start == "after":
        raise RequestError(f"{constraint.param} cannot apply to a message that is continued", param=constraint.param)
    if isinstance(chat, Chat):
        reasoning = config.reasoning
        has_reasoning = reasoning and (config.start != "after" or reasoning.content_prefix)
        if _restricts_calls(chat, config) or (constraint and (has_reasoning or config.calls)):
            return Grammar("ebnf", _ReplyGrammar(chat, constraint, config, lark).source())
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
        self._constraint = constraint
        self._config = config
        self._lark = lark
        self._required = chat.tool_choice == "required"
        self._calls = CallGrammar(lark, chat, config, config.calls) if config.calls else None
        # Without a constraint or a required call, the grammar should change nothing outside the calls.
        self._free_calls = None if self._required or constraint else self._calls

    def source(self) -> str:
        lark, config = self._lark, self._config
        fmt = config.reasoning
        if not fmt or config.start == "after":
            return lark.source(self._answer([]))
        reasoned = self._reasoned(fmt)
        if config.start == "inside":
            return lark.source(reasoned)
        # The parser takes a reply that begins with the marker as reasoning, so free text must not.
        excluded = [rf"\s*{escape(fmt.open)}{ANYTHING}"] if lark.is_plain(fmt.open) else []
        if fmt.content_prefix:
            opening = lark.marker(fmt.open)
        elif self._free_calls:
            opening = lark.text_through(fmt.open, r"\s*")
        else:
            opening = f"{_NEWLINES} {lark.marker(fmt.open)}"
        return lark.source(f"{opening} {reasoned} | {self._answer(excluded)}")

    def _reasoned(self, fmt: ReasoningFormat) -> str:
        """Matches the reply from the inside of its reasoning."""
        lark, calls = self._lark, self._free_calls
        closing = lark.marker(fmt.after_close + ("" if calls else self._config.after_reasoning))
        rest = f"{lark.text_through(fmt.close)} {closing} {self._answer([])}"
        if not calls or fmt.content_prefix or not calls.triggers:
            return rest
        if calls.opening in calls.triggers and lark.is_plain(calls.opening):  # Reasoning may mention the trigger.
            return rest
        # Calls can also end a reply whose reasoning was never closed. No unenforced call may come before them.
        text = lark.terminal(ANYTHING, [f"{ANYTHING}{escape(one)}{ANYTHING}" for one in calls.header_triggers])
        inside = lark.rule(f"{lark.terminal_through(calls.opening, text)} {calls.after(calls.opening)}")
        return lark.either(rest, f"{inside}{'+' * calls.parallel} ({rest})?")

    def _answer(self, unless: list[str]) -> str:
        """Matches content or tool calls. Free text must not match any pattern in `unless`."""
        lark, config, calls = self._lark, self._config, self._calls
        header = config.reasoning.content_prefix if config.reasoning else ""
        if self._free_calls and not header:
            return self._free_answer(self._free_calls, unless)
        begun = config.continued and config.start == "after"
        options = [f"{'' if header else _NEWLINES} {calls.after('')}"] if calls else []
        if not self._required:
            content = self._constrained(self._constraint) if self._constraint else self._free_text(unless)
            options.append(f"{'' if begun else lark.marker(header)} {content}")
        if self._free_calls and config.reasoning and not begun:
            return f"{self._other_message(config.reasoning)}* {lark.either(*options)}"
        return lark.either(*options)

    def _other_message(self, fmt: ReasoningFormat) -> str:
        """Matches a harmony message that does not end the reply, such as a remark before a call."""
        lark = self._lark
        headers = [lark.marker(one) for one in (fmt.open, *fmt.ignored) if one not in (fmt.close, fmt.after_close)]
        text = lark.text_through(fmt.close, unless=self._call_patterns())
        return lark.rule(f"{lark.either(*headers)} {text} {lark.marker(fmt.after_close)}")

    def _free_answer(self, calls: CallGrammar, unless: list[str]) -> str:
        """Matches any text, except that a trigger must begin a call."""
        lark, fmt = self._lark, self._config.reasoning
        text = self._free_text(unless)
        if not calls.triggers:
            return lark.either(calls.after(""), text)
        openings = {one: lark.text_through(one, unless=unless) for one in calls.triggers}
        opened = [f"{opening} {calls.after(one)}" for one, opening in openings.items()]
        called = lark.either(*opened, *calls.unopened())
        passages = [f"{opening} {_END_OF_CODE}" for opening in openings.values()] + [called] * calls.parallel
        if fmt and fmt.reopens and not lark.is_plain(fmt.open):
            passages.append(f"{lark.text_through(fmt.open)} {lark.text_through(fmt.close)}")
        return f"{lark.either(*passages)}* {text if calls.parallel else lark.either(called, text)}"

    def _free_text(self, unless: list[str]) -> str:
        """Matches any text that the parser would not read as a tool call."""
        return self._lark.terminal(ANYTHING, [*unless, *self._call_patterns()])

    def _call_patterns(self) -> list[str]:
        """Returns patterns for the texts with a call, unless a lazy trigger ends such a text by itself."""
        calls, fmt = self._config.calls, self._config.reasoning
        if calls and not calls.triggers:
            return [rf'\s*\{{\s*"({"|".join(ENVELOPE_KEYS)})"{ANYTHING}']
        if calls and fmt and fmt.content_prefix:
            before_name = sorted({escape(marker_parts(str(head[0]))[-1]) for head in calls.headers})
            return [f"{ANYTHING}({'|'.join(before_name)}){ANYTHING}"]
        return []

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
