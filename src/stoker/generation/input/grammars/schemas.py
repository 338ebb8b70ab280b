"""Checks that llguidance can enforce a JSON schema, and finds the keyword at fault if it cannot."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from stoker.protocol.compilation import MAX_GRAMMAR_LENGTH, LimitError, check_length, validation_error
from stoker.protocol.lark import Lark, limit_whitespace
from stoker.text.schemas import Schema

_GROUPS = ("$defs", "definitions", "properties", "patternProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_MAX_TRIED = 64  # sub-schemas at each level, in the search for the keyword at fault
_MAX_CHECKED = 4 * MAX_GRAMMAR_LENGTH
_MAX_SEARCHED = 1 << 18  # characters in all the schemas that this search compiles


class UnenforceableError(Exception):
    """No grammar can enforce the schema."""


class CheckedLark(Lark):
    """Raises LimitError once the schemas that it has checked are too long in all."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        super().__init__(controls)
        self._checked: dict[str, str] = {}  # each schema's fault
        self._checked_length = 0

    def json(self, schema: Schema) -> str:
        self.check(schema)
        return super().json(schema)

    def check(self, schema: Schema) -> None:
        if (text := json.dumps(schema)) not in self._checked:
            self._checked_length += len(text)
            if self._checked_length > _MAX_CHECKED:
                raise LimitError(f"its schemas expand beyond the limit of {_MAX_CHECKED:,} characters")
            self._checked[text] = _fault(schema)
        if fault := self._checked[text]:
            raise UnenforceableError(fault)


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


def check_schema(schema: Schema) -> None:
    if fault := _fault(schema):
        raise UnenforceableError(fault)


def _fault(schema: Schema) -> str:
    """Returns why the schema cannot be enforced, or "" if it can. In a large schema, the path may stop short."""
    try:
        if not (fault := _compile(text := json.dumps(limit_whitespace(schema)))):
            return ""
    except LimitError as error:
        return str(error)
    if "recursion limit" in fault:
        return "it is nested too deeply"
    budget = _MAX_SEARCHED + 2 * len(text)

    def fails(part: Schema) -> bool:
        nonlocal budget
        part_text = json.dumps(limit_whitespace(extract(part, schema)))
        if (budget := budget - len(part_text)) < 0:
            raise LimitError
        return bool(_compile(part_text))

    path = "#"
    part = schema
    with suppress(LimitError):
        while deeper := next((one for one in islice(_parts(part), _MAX_TRIED) if fails(one[1])), None):
            name, part = deeper
            path += f"/{name}"
        for keyword in islice(reversed(part), _MAX_TRIED):
            if keyword != "type" and not fails({key: part[key] for key in part if key != keyword}):
                return f"{keyword!r} at {path}: {fault}"
    return f"at {path}: {fault}"


def _parts(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword in _GROUPS:
        group = schema.get(keyword)
        members = group.items() if isinstance(group, dict) else enumerate(group) if isinstance(group, list) else ()
        yield from ((f"{keyword}/{key}", part) for key, part in members if isinstance(part, dict))
    yield from ((key, schema[key]) for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict))


def _compile(schema: str) -> str:
    """Returns llguidance's complaint, if it has one, or raises LimitError."""
    from llguidance import LLMatcher

    check_length(len(schema))
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
    except ValueError as error:
        return str(error)
    return validation_error(grammar)
