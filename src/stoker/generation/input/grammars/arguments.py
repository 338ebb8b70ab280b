"""Turns a tool's schema into a grammar for its arguments, in each syntax that text/arguments.py reads."""

import json
from typing import Any

from stoker.generation.input.grammars.custom import grammar_terminal
from stoker.generation.input.grammars.schemas import CheckedLark, UnenforceableError, Unenforced, extract
from stoker.generation.input.grammars.subschemas import COMBINATIONS
from stoker.protocol.lark import ANYTHING, SPACE, Lark, escape
from stoker.text.formats import CallFormat, Keywords, Quoted, Tags
from stoker.text.schemas import ALL_TYPES, Schema, Tool, branches, needs_quotes, required_of, resolve, types_of

_IGNORED = {"$schema", "$id", "$defs", "definitions"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_COMPOSITE_KEYWORDS = {"$ref", *COMBINATIONS}
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
_KEY = r'[^\s<>":,{}\[\]]{1,64}'
_FREE_KEY = r'[^<>"\n]{1,128}'
_KEYWORD = r"[a-zA-Z_][a-zA-Z0-9_.-]{0,63}"
# These are the literals that Python writes differently from JSON.
_PYTHON_LITERALS = {"string": r"""'([^'\\]|\\['"\\nrt])*'""", "boolean": "True|False", "null": "None"}
_MAX_DEPTH = 6  # A deeper value is written as JSON, which also ends a recursive schema.
_MAX_STEPS = 20_000  # References can make a small schema expand into a huge one.


def schema_arguments(lark: CheckedLark, fmt: CallFormat, tool: Tool) -> tuple[str, list[Unenforced]]:
    """Takes an adapted schema. Returns its grammar and the keywords that this format cannot enforce."""
    arguments = _Arguments(lark, fmt, tool)
    return arguments.whole(), arguments.unenforced


def free_arguments(lark: Lark, fmt: CallFormat, syntax: Tags | Quoted, unless: list[str]) -> str:
    """Allows any arguments whose strings match nothing in `unless`, and then the call's tail."""
    if isinstance(syntax, Tags):
        between, start, end = lark.terminal(SPACE), "", syntax.end.strip()
        markers = lark.either(*(lark.marker(one) for one in (syntax.value, syntax.json_value) if one))
        opening = f"{lark.marker(syntax.key)} {lark.terminal(_FREE_KEY)} {markers}"
    else:
        between, start, end = lark.terminal(f"[^{escape(syntax.quote[0])}]*"), '"{"', syntax.quote
        opening = lark.marker(end)
    endings = [lark.marker(fmt.tail)]
    if not fmt.end:  # The parser repairs a last string that lacks its closing marker.
        endings.append(f"{opening} {lark.text_through(fmt.tail, unless=unless, lazy=False)}")
    string = lark.text_through(end, unless=unless)
    return f"{start} {between} ({opening} {string} {between})* {lark.either(*endings)}"


def free_keywords(lark: Lark) -> str:
    return _any_keywords(lark, lark.either(lark.json({}), *map(lark.terminal, _PYTHON_LITERALS.values())))


def _any_keywords(lark: Lark, value: str) -> str:
    member = f'{lark.terminal(_KEYWORD)} "=" {value}'
    return f'({member} (", " {member})*)?'


def _in_order(lark: Lark, members: list[tuple[str, bool]], separator: str) -> str:
    """Matches members, each given with whether it is required, and a separator between those that are present."""
    first = later = ""  # Both match the remaining members; `later` applies once one has been written.
    for member, required in reversed(members):
        member = f"{member} {later}"
        first = lark.either(member, *[first] * (not required))
        later = lark.either(f"{lark.text(separator)} {member}", *[later] * (not required))
    return first


def custom_arguments(lark: Lark, fmt: CallFormat, key: str, definition: str) -> str:
    """Allows one string argument, which follows a Lark grammar."""
    syntax = fmt.arguments
    if isinstance(syntax, Keywords):
        opening, closing = lark.text(f'{key}="'), lark.text('"')
        return lark.rule(f"{opening} {grammar_terminal(lark, definition, in_json=True)} {closing}", "TEXT")
    if not isinstance(syntax, Tags | Quoted):
        opening = lark.terminal(rf'\{{{SPACE}{escape(json.dumps(key, ensure_ascii=False))}{SPACE}:{SPACE}"')
        closing = lark.terminal(rf'"{SPACE}\}}')
        return lark.rule(f"{opening} {grammar_terminal(lark, definition, in_json=True)} {closing}", "TEXT")
    text = grammar_terminal(lark, definition, in_json=False)
    end = syntax.end.strip() if isinstance(syntax, Tags) else syntax.quote
    if lark.is_plain(end):  # The parser would end the string there.
        text = lark.rule(f"{text} & ~/{ANYTHING}{escape(end)}{ANYTHING}/", "TEXT")
    if isinstance(syntax, Quoted):
        return f'{lark.text("{" + key + ":")} {lark.marker(end)} {lark.terminal_through(end, text)} "}}"'
    opening = f"{lark.marker(syntax.key)} {lark.text(key)} {lark.marker(syntax.value + syntax.pad)}"
    return f"{opening} {lark.terminal_through(syntax.pad + end, text)} {lark.text(syntax.end.removeprefix(end))}"


def _has_only(schema: Schema, keywords: set[str]) -> bool:
    return not _other_keywords(schema, keywords)


def _other_keywords(schema: Schema, keywords: set[str]) -> list[str]:
    return [key for key in schema if key not in keywords and key not in _IGNORED and not key.startswith("x-")]


class _Arguments:
    def __init__(self, lark: CheckedLark, fmt: CallFormat, tool: Tool) -> None:
        self._lark = lark
        self._syntax = fmt.arguments
        self._root = tool.parameters
        self._strict = tool.strict
        self._steps = 0
        self._json_rules: dict[str, str] = {}
        self._quoted_rules: dict[tuple[int, int], str] = {}
        self.unenforced: list[Unenforced] = []

    def whole(self) -> str:
        schema = self._root
        if isinstance(self._syntax, Quoted):
            return self._quoted(self._syntax.quote, schema, "#", 0)
        if not isinstance(self._syntax, Tags | Keywords):
            return self._lark.json(schema)
        target = resolve(schema.get("$ref"), schema)
        if _has_only(schema, {"type", "$ref"}) and isinstance(target, dict):
            schema = target
        for keyword in _other_keywords(schema, _OBJECT_KEYWORDS):
            self._skip(keyword, "#", "this model writes each argument on its own")
        return self._tags(self._syntax, schema) if isinstance(self._syntax, Tags) else self._keywords(schema)

    def _skip(self, keyword: str, path: str, reason: str) -> None:
        self.unenforced.append(Unenforced(keyword, path))
        if self._strict:
            raise UnenforceableError(f"{self.unenforced[-1]}: {reason}")

    def _alternatives(self, schema: Any, path: str, depth: int = 0) -> list[Schema]:
        """Returns the schema's alternatives, each with a single type where possible."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise UnenforceableError("it has too many alternatives")
        if not isinstance(schema, dict):
            return [{"type": kind} for kind in sorted(ALL_TYPES)] if schema else []
        if depth < _MAX_DEPTH and "$ref" in schema and _has_only(schema, {"$ref"}):
            return self._alternatives(resolve(schema["$ref"], self._root), path, depth + 1) or [schema]
        for keyword in COMBINATIONS:
            # llguidance has accepted this oneOf, so its parts exclude each other.
            splits = schema.get(keyword) and (keyword != "allOf" or len(schema[keyword]) == 1)
            if depth < _MAX_DEPTH and splits and _has_only(schema, {keyword}):
                return [option for part in schema[keyword] for option in self._alternatives(part, path, depth + 1)]
        if schema.keys() & _COMPOSITE_KEYWORDS:
            may_be_string = any("string" in types_of(one) for one in branches(schema, self._root))
            if not (may_be_string and isinstance(self._syntax, Tags)):
                return [schema]
            self._skip(min(schema.keys() & _COMPOSITE_KEYWORDS), path, "this model writes strings without quotes")
            schema = {key: value for key, value in schema.items() if key not in _COMPOSITE_KEYWORDS}
        named = schema.get("type", ALL_TYPES)
        types = types_of(schema) & ({named} if isinstance(named, str) else set(named))
        return [schema | {"type": kind} for kind in sorted(types)] or [schema]

    def _members(self, schema: Schema) -> list[tuple[str, Any, bool]]:
        """Returns each key, its schema, and whether it is required."""
        required, extra = dict.fromkeys(required_of(schema)), schema.get("additionalProperties", True)
        members = schema.get("properties", {})
        members = members | {key: extra for key in required if key not in members}
        return [(key, part, key in required) for key, part in members.items() if part is not False]

    def _bare_string(self, option: Schema, path: str, end: str, pad: str = "") -> str | None:
        """Matches the string and then `end`. Returns None unless it is a string that needs no quotes."""
        if option.get("type") != "string" or (self._strict and needs_quotes(option)):
            return None
        shortest, longest = int(option.get("minLength", 0)), option.get("maxLength")
        if (values := [option["const"]] if "const" in option else option.get("enum")) is not None:
            texts = [text for text in values if isinstance(text, str)]
            texts = [text for text in texts if len(text) >= shortest and (longest is None or len(text) <= longest)]
            if not texts:
                raise UnenforceableError("'enum' or 'const': an argument allows no value")
            pattern = f"({'|'.join(map(escape, texts))})"
        elif self._strict and option.keys() & {"minLength", "maxLength"}:
            if longest is not None and shortest > longest:
                raise UnenforceableError("'minLength' is above 'maxLength': an argument allows no value")
            pattern = f"(?s:.{{{shortest},{'' if longest is None else int(longest)}}})"
        else:
            self.unenforced += [Unenforced(keyword, path) for keyword in option if keyword in _STRING_KEYWORDS]
            pattern = ANYTHING
        inside = [f"{ANYTHING}{escape(end)}(?s:.+)"] if pad and self._lark.is_plain(end) else []
        return self._lark.text_through(pad + end, pattern, inside)

    def _json(self, option: Schema) -> str:
        if (key := json.dumps(option)) not in self._json_rules:  # With a reference, `extract` copies the whole root.
            self._json_rules[key] = self._lark.json(extract(option, self._root))
        return self._json_rules[key]

    def _tags(self, tags: Tags, schema: Schema) -> str:
        lark = self._lark
        members = [
            lark.rule(f"{lark.marker(tags.key)} {lark.text(key)} {self._tagged(tags, part, f'#/properties/{key}')}")
            + "?" * (not required)
            for key, part, required in self._members(schema)
        ]
        if not members and (extra := schema.get("additionalProperties", True)) is not False:
            value = self._tagged(tags, extra, "#/additionalProperties")
            members = [f"({lark.marker(tags.key)} {lark.terminal(_KEY)} {value})*"]
        return " ".join(members)

    def _tagged(self, tags: Tags, schema: Any, path: str) -> str:
        lark, end = self._lark, tags.end.strip()
        values = []
        for option in self._alternatives(schema, path):
            if bare := self._bare_string(option, path, end, tags.pad):
                values.append(f"{lark.marker(tags.value + tags.pad)} {bare} {lark.text(tags.end.removeprefix(end))}")
                continue
            opening = lark.marker((tags.json_value or tags.value) + tags.pad)
            values.append(f"{opening} {self._json(option)} {lark.marker(tags.pad + tags.end)}")
        if not values:
            raise UnenforceableError("an argument allows no value")
        return lark.either(*values)

    def _keywords(self, schema: Schema) -> str:
        members = [
            (f"{self._lark.text(key + '=')} {self._literal(part, f'#/properties/{key}')}", required)
            for key, part, required in self._members(schema)
        ]
        if members or (extra := schema.get("additionalProperties", True)) is False:
            return _in_order(self._lark, members, ", ")
        return _any_keywords(self._lark, self._literal(extra, "#/additionalProperties"))

    def _literal(self, schema: Any, path: str) -> str:
        """Matches JSON, and also Python's spelling of a scalar whose schema has only a type."""
        if not (options := self._alternatives(schema, path)):
            raise UnenforceableError("an argument allows no value")
        plain = (str(option.get("type")) for option in options if _has_only(option, {"type"}))
        spellings = [self._lark.terminal(_PYTHON_LITERALS[kind]) for kind in plain if kind in _PYTHON_LITERALS]
        return self._lark.either(*map(self._json, options), *spellings)

    def _quoted(self, quote: str, schema: Any, path: str, depth: int) -> str:
        key = (id(schema), depth)  # The root keeps each schema alive, so its id is unique.
        if key in self._quoted_rules:
            return self._quoted_rules[key]
        lark = self._lark
        values = []
        for option in self._alternatives(schema, path):
            kind = option.get("type") if depth < _MAX_DEPTH else None
            if bare := self._bare_string(option, path, quote):
                values.append(f"{lark.marker(quote)} {bare}")
            elif kind == "object" and _has_only(option, _OBJECT_KEYWORDS):
                values.append(f'"{{" {self._quoted_members(quote, option, path, depth + 1)} "}}"')
            elif kind == "array" and _has_only(option, {"type", "items"}):
                item = self._quoted(quote, option.get("items", True), f"{path}/items", depth + 1)
                values.append(f'"[" ({item} ("," {item})*)? "]"')
            else:
                values.append(self._json(option))
        if not values:
            raise UnenforceableError("an argument allows no value")
        return self._quoted_rules.setdefault(key, lark.either(*values))

    def _quoted_members(self, quote: str, schema: Schema, path: str, depth: int) -> str:
        lark = self._lark
        if not (members := self._members(schema)):
            if (extra := schema.get("additionalProperties", True)) is False:
                return ""
            value = self._quoted(quote, extra, f"{path}/additionalProperties", depth)
            member = f'{lark.terminal(_KEY)} ":" {value}'
            return f'({member} ("," {member})*)?'
        rules = [
            (f"{lark.text(key + ':')} {self._quoted(quote, part, f'{path}/properties/{key}', depth)}", required)
            for key, part, required in sorted(members, key=lambda member: member[0].lower(), reverse=True)
        ]
        return _in_order(lark, rules[::-1], ",")
