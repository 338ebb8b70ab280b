"""Checks that llguidance can enforce a JSON schema, and finds the keyword at fault if it cannot."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from stoker.generation.input.grammars.subschemas import COMBINATIONS, slots
from stoker.protocol.compilation import MAX_GRAMMAR_LENGTH, LimitError, check_length, validation_error
from stoker.protocol.lark import Lark, limit_whitespace
from stoker.text.schemas import Schema

_DEFINITIONS = ("$defs", "definitions")
_HOLDS_SCHEMAS = (*_DEFINITIONS, "properties", "patternProperties", "prefixItems", *COMBINATIONS, "$ref")
_MAX_TRIED = 64  # subschemas at each level, in the search for the keyword at fault
_MAX_CHECKED = 4 * MAX_GRAMMAR_LENGTH
_MIN_PROBE_COST = _MAX_CHECKED // 2048
_MAX_SEARCHED = 1 << 18  # characters in all the schemas that this search compiles


class UnenforceableError(Exception):
    """No grammar can enforce the schema."""


class Unenforced(NamedTuple):
    """A keyword that the grammar does not enforce in full."""

    keyword: str
    path: str
    refuses_strict: bool = True  # Otherwise a strict schema only gets a warning too.

    def __str__(self) -> str:
        return f"{self.keyword!r} at {self.path}"


class CheckedLark(Lark):
    """Raises LimitError once the schemas that it has checked are too long in all."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        super().__init__(controls)
        self._errors: dict[str, str] = {}
        self._checked_length = 0

    def json(self, schema: Schema) -> str:
        self.check(schema)
        return super().json(schema)

    def check(self, schema: Schema) -> None:
        """Raises UnenforceableError, which names the keyword at fault."""
        if not (message := self.compile_error(schema)):
            return
        if "recursion limit" in message:
            raise UnenforceableError("it is nested too deeply")
        path, _, keyword = locate_error(schema)
        raise UnenforceableError(f"{keyword!r} at {path}: {message}" if keyword else f"at {path}: {message}")

    def compile_error(self, schema: Schema, *, probe: bool = False) -> str:
        """Returns why llguidance refuses the schema, or "". A `probe` has a minimum cost, so few can be made."""
        if (text := json.dumps(limit_whitespace(schema))) not in self._errors:
            self.spend(max(len(text), _MIN_PROBE_COST * probe))
            try:
                self._errors[text] = _compile(text)
            except LimitError as error:
                raise UnenforceableError(str(error)) from None
        return self._errors[text]

    def spend(self, length: int) -> None:
        """Counts characters of schemas against the request's limit."""
        self._checked_length += length
        if self._checked_length > _MAX_CHECKED:
            raise LimitError(f"its schemas expand beyond the limit of {_MAX_CHECKED:,} characters")


def extract(part: Any, root: Schema) -> Schema:
    """Returns `part` as a schema of its own, whose references still resolve as they did in `root`."""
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


def locate_error(schema: Schema) -> tuple[str, Schema, str | None]:
    """Returns the path, the part and the keyword that llguidance refuses. In a large schema, it may stop short."""
    budget = _MAX_SEARCHED + 2 * len(json.dumps(schema))

    def fails(part: Schema) -> bool:
        nonlocal budget
        part_text = json.dumps(limit_whitespace(extract(part, schema)))
        if (budget := budget - len(part_text)) < 0:
            raise LimitError
        return bool(_compile(part_text))

    path = "#"
    part = schema
    with suppress(LimitError):
        # llguidance reports a schema's invalid type before any error in its parts.
        while not fails({"type": part.get("type", "object")}) and (
            deeper := next((one for one in islice(_parts(part), _MAX_TRIED) if fails(one[1])), None)
        ):
            name, part = deeper
            path += f"/{name}"
        # A keyword that holds other schemas is blamed last, since removing it loses the most.
        for keyword in sorted(islice(reversed(part), _MAX_TRIED), key=_HOLDS_SCHEMAS.__contains__):
            if keyword != "type" and not fails({key: part[key] for key in part if key != keyword}):
                return path, part, keyword
    return path, part, None


def _parts(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword in _DEFINITIONS:
        if isinstance(group := schema.get(keyword), dict):
            yield from ((f"{keyword}/{key}", part) for key, part in group.items() if isinstance(part, dict))
    yield from ((name, holder[key]) for name, holder, key in slots(schema) if isinstance(holder[key], dict))


def _compile(schema: str) -> str:
    """Returns llguidance's error message, or "" if the schema compiles. Raises LimitError."""
    from llguidance import LLMatcher

    check_length(len(schema))
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
    except ValueError as error:
        return str(error)
    return validation_error(grammar)
