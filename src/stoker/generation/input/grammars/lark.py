"""Writing grammars in llguidance's Lark, and finding what is wrong with a schema that it refuses.

Its lexer is greedy and never backs up, so two terminals that may come next should differ before one of them ends.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from stoker.text.schemas import Schema
from stoker.wire.grammars import bounded, compile_safely

ANYTHING = "(?s:.*)"
_MAX_SUSPECTS = 64  # schemas tried at each level, in the search for a fault


class UnenforceableError(Exception):
    """No grammar can be had for a schema."""


class Lark:
    """Collects rules. Its methods return expressions."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._splitter = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        if (key := (prefix, body)) not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def either(self, *options: str) -> str:
        return self.rule(" | ".join(option or '""' for option in dict.fromkeys(options)))

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""

    def marker(self, marker: str) -> str:
        pieces = filter(None, self._splitter.split(marker))
        return " ".join(f"<[{self._controls[one]}]>" if one in self._controls else self.text(one) for one in pieces)

    def is_plain(self, marker: str) -> bool:
        return not self._splitter.search(marker)

    def terminal(self, pattern: str, unless: list[str] | None = None) -> str:
        exclusions = "".join(f" & ~/{excluded}/" for excluded in unless or ())
        return self.rule(f"/{pattern}/{exclusions}", "TEXT")

    def through(self, marker: str, pattern: str = ANYTHING, unless: list[str] | None = None) -> str:
        """Text that matches `pattern`, up to and including the first `marker`."""
        plain = self._splitter.split(marker)[0]
        text = self.terminal(pattern + escape(plain), unless)
        if plain == marker:
            return self.rule(text, "lazy", "[lazy]")
        return f"{text} {self.marker(marker.removeprefix(plain))}"

    def json(self, schema: Schema) -> str:
        check_schema(schema)
        return self.rule(f"%json {json.dumps(bounded(schema))}")


def escape(text: str) -> str:
    """As a regex."""
    return re.sub(r"[^a-zA-Z0-9]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def extract(part: Any, root: Schema) -> Schema:
    """A schema for `part` alone, whose references still reach what they did in `root`."""
    if not isinstance(part, dict):
        return {} if part else {"allOf": [part]}
    moved: Schema = _rebased(part)
    return part if moved == part else moved | {"$defs": {"root": _rebased(root)}}


def _rebased(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebased(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _rebased(item) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = "#/$defs/root" + target[1:]
    return moved


def check_schema(schema: Schema) -> None:
    if not (fault := _fault(schema)):
        return
    if "recursion limit" in fault:
        raise UnenforceableError("it is nested too deeply")
    path, part = "#", schema
    while deeper := next((one for one in islice(_parts(part), _MAX_SUSPECTS) if _fault(extract(one[1], schema))), None):
        path, part = f"{path}/{deeper[0]}", deeper[1]
    for keyword in islice(reversed(part), _MAX_SUSPECTS):
        if keyword != "type" and not _fault(extract({key: part[key] for key in part if key != keyword}, schema)):
            raise UnenforceableError(f"{keyword!r} at {path}: {fault}")
    raise UnenforceableError(f"at {path}: {fault}")


def _parts(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword in (
        "$defs",
        "definitions",
        "properties",
        "patternProperties",
        "prefixItems",
        "anyOf",
        "oneOf",
        "allOf",
    ):
        group = schema.get(keyword)
        members = group.items() if isinstance(group, dict) else enumerate(group) if isinstance(group, list) else ()
        yield from ((f"{keyword}/{key}", part) for key, part in members if isinstance(part, dict))
    yield from ((key, schema[key]) for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict))


def _fault(schema: Schema) -> str:
    return _compile(json.dumps(bounded(schema)))


@lru_cache(256)  # an agent sends the same tools every turn
def _compile(schema: str) -> str:
    from llguidance import LLMatcher

    try:
        fault = compile_safely(
            lambda text: LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text)), schema
        )
    except ValueError as error:
        fault = str(error)
    return " ".join(fault.split())[:300]
