"""Checks that llguidance can enforce a JSON schema, and finds the keyword at fault if it cannot."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from stoker.protocol.lark import Lark, compile_safely, limit_whitespace
from stoker.text.schemas import Schema

_GROUPS = ("$defs", "definitions", "properties", "patternProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_MAX_TRIED = 64  # sub-schemas at each level, in the search for the keyword at fault


class UnenforceableError(Exception):
    """No grammar can enforce the schema."""


class CheckedLark(Lark):
    def json(self, schema: Schema) -> str:
        check_schema(schema)
        return super().json(schema)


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
    if not (fault := _fault(schema)):
        return
    if "recursion limit" in fault:
        raise UnenforceableError("it is nested too deeply")
    path = "#"
    part = schema
    while deeper := next((one for one in islice(_parts(part), _MAX_TRIED) if _fault(extract(one[1], schema))), None):
        name, part = deeper
        path += f"/{name}"
    for keyword in islice(reversed(part), _MAX_TRIED):
        if keyword != "type" and not _fault(extract({key: part[key] for key in part if key != keyword}, schema)):
            raise UnenforceableError(f"{keyword!r} at {path}: {fault}")
    raise UnenforceableError(f"at {path}: {fault}")


def _parts(schema: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword in _GROUPS:
        group = schema.get(keyword)
        members = group.items() if isinstance(group, dict) else enumerate(group) if isinstance(group, list) else ()
        yield from ((f"{keyword}/{key}", part) for key, part in members if isinstance(part, dict))
    yield from ((key, schema[key]) for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict))


def _fault(schema: Schema) -> str:
    return _compile(json.dumps(limit_whitespace(schema)))


@lru_cache(256)  # An agent sends the same tools every turn.
def _compile(schema: str) -> str:
    from llguidance import LLMatcher

    def validate(text: str) -> str:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))

    try:
        fault = compile_safely(validate, schema)
    except ValueError as error:
        fault = str(error)
    return " ".join(fault.split())[:300]
