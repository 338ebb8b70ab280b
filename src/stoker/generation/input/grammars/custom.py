"""Turns a custom tool's Lark grammar into one terminal, for text that is written raw or inside a JSON string.

llguidance's lexer is greedy and never backs up. If the grammar stayed as rules, its last terminal could consume the
closing marker. And inside JSON, `/.*/ "\\n"` could never end, since both terminals can begin with a backslash. One
terminal has neither fault, but it allows recursion only to a fixed depth.
"""

import json
import re
from typing import NamedTuple

from stoker.generation.input.grammars.recursion import (
    NOTHING,
    Tokens,
    dependency_order,
    is_name,
    join_alternatives,
    without_edge_recursion,
)
from stoker.generation.input.grammars.regexes import first_bytes, json_escaped
from stoker.protocol.compilation import MAX_GRAMMAR_LENGTH, validation_error
from stoker.protocol.lark import Lark, escape

MAX_DEPTH = 32
_MAX_EXPANDED = MAX_GRAMMAR_LENGTH // 2
_COST_PER_CHARACTER = 8  # Reading a grammar takes time even if it expands to little.
_MIN_LENGTH = 1024  # A shorter grammar costs as much, which bounds the number of grammars.
_TOO_LARGE = "the request's grammars are too large"

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"""[ \t\r]+ | (?://|\#).*
      | (?P<token> {_STRING}(?:[ \t]*\.\.[ \t]*{_STRING}|i)?
                 | /(?:\\.|[^/\\])++/[imslux]*
                 | ~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)? | \{{[\d, ]{{1,32}}\}}
                 | (?:%|->[ \t]*)?\w(?:[\w.]|-(?!>))*
                 | [\n:|()\[\]?*+!,] )""",
    re.VERBOSE,
)
_HEAD = re.compile(r"[!?]{0,2}([\w-]+)(?:\.\d+)?")
_WHOLE, _SKIP = "% whole", "% skip"  # No grammar can define these names.
_EXPONENT = r"[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_DECIMAL}(?:{_EXPONENT})?|[0-9]+{_EXPONENT})"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?(?:[0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z_0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\n\f\r]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": r"\/\/.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
}


class _Grammar(NamedTuple):
    rules: dict[str, Tokens]
    ignored: list[Tokens]


class GrammarChecker:
    """Checks the grammars of one request, which share a limit on their size."""

    def __init__(self) -> None:
        self._remaining = _MAX_EXPANDED

    def fault(self, definition: str) -> str:
        """Returns why the grammar cannot be enforced, or "" if it can."""
        cost = _COST_PER_CHARACTER * max(len(definition), _MIN_LENGTH)
        if cost > self._remaining:
            return _TOO_LARGE
        lark = Lark({})
        try:
            source = lark.source(
                f'{grammar_terminal(lark, definition, in_json=True, max_length=self._remaining)} "\\""'
            )
            return validation_error(source).partition(" | ")[0] or ("" if first_bytes(source) else "it allows no text")
        except ValueError as error:
            return str(error)
        finally:
            self._remaining -= max(cost, lark.length)


def grammar_terminal(lark: Lark, definition: str, *, in_json: bool, max_length: int = MAX_GRAMMAR_LENGTH) -> str:
    """Raises ValueError for a grammar that cannot be read, or that expands to more than `max_length` characters."""
    limit = lark.length + max_length
    rules, ignored = _read(definition)
    rules = without_edge_recursion(rules)
    rules[_WHOLE] = ["start"]
    if ignored:
        rules = {name: body if name.isupper() else _with_ignored(body) for name, body in rules.items()}
        rules |= {_SKIP: ["(", *join_alternatives(ignored), ")", "*"], _WHOLE: ["start", _SKIP]}
    order = dependency_order(rules, _WHOLE)
    literals = {token for name in order for token in rules[name] if token[0] in '"/'}
    terminals = {one: lark.rule(f"/{_pattern(one, in_json)}/", "TEXT") for one in sorted(literals)}
    # A recursive reference finds the terminal of the previous pass, so each pass allows one more level.
    terminals |= dict.fromkeys(order, NOTHING)
    for _ in range(MAX_DEPTH):
        before = terminals.copy()
        for name in order:
            terminals[name] = lark.rule(" ".join(terminals.get(token, token) for token in rules[name]) or '""', "TEXT")
        if lark.length > limit:
            raise ValueError(_TOO_LARGE)
        if terminals == before:
            break
    return terminals[_WHOLE]


def _read(definition: str) -> _Grammar:
    lines: list[Tokens] = [[]]
    position = 0
    while position < len(definition):
        if not (match := _TOKEN.match(definition, position)):
            raise ValueError(f"Stoker does not support {definition[position : position + 20]!r}")
        position = match.end()
        if match["token"] == "\n":
            lines += [[]] * bool(lines[-1])
        elif match["token"] == "|" and not lines[-1] and len(lines) > 1:  # This line continues the rule above.
            lines.pop()
            lines[-1].append("|")
        elif match["token"]:
            lines[-1].append(match["token"])
    grammar = _Grammar({}, [])
    for line in filter(None, lines):
        colon = line.index(":") if ":" in line else 0
        if line[0] == "%ignore":
            grammar.ignored.append(line[1:])
        elif line[0] == "%import":
            grammar.rules.update(_imports(line[1:]))
        elif (head := _HEAD.fullmatch("".join(line[:colon]))) and head[1] not in grammar.rules:
            grammar.rules[head[1]] = [token for token in line[colon + 1 :] if not token.startswith("->")]
        else:
            raise ValueError(f"Stoker does not support {' '.join(line)[:40]!r}")
    return grammar


def _imports(line: Tokens) -> dict[str, Tokens]:
    alias = line.pop().lstrip("-> \t") if line and line[-1].startswith("->") else ""
    names = [token.removeprefix("common.") for token in line if token not in ("common", "(", ",", ")")]
    if unknown := set(names) - set(_COMMON):
        raise ValueError(f"{min(unknown)!r} cannot be imported")
    return {alias or name: [f"/{_COMMON[name]}/"] for name in names}


def _with_ignored(body: Tokens) -> Tokens:
    """Allows ignored text before each terminal."""
    tokens = []
    for token in body:
        is_terminal = token[0] in '"/' or (is_name(token) and token.isupper())
        tokens += ["(", _SKIP, token, ")"] if is_terminal else [token]
    return tokens


def _pattern(literal: str, in_json: bool) -> str:
    """Takes a string, a range of characters or a regex, as Lark writes them."""
    if literal[0] == "/":
        pattern, _, flags = literal[1:].rpartition("/")
    else:
        ends = [escape(_unquoted(text)) for text in re.findall(_STRING, literal)]
        pattern, flags = f"[{'-'.join(ends)}]" if len(ends) == 2 else ends[0], "i" * literal.endswith("i")
    pattern = f"(?{flags}:{pattern})" if flags or not pattern else pattern
    return json_escaped(pattern) if in_json else pattern


def _unquoted(string: str) -> str:
    return str(json.loads(re.sub(r"\\.", lambda pair: "\\u00" if pair[0] == "\\x" else pair[0], string), strict=False))
