"""Checks the structured output keywords. The constraint is compiled later."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct

from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.request.types import Constraint

JSON_OBJECT = {"type": "object"}
_TYPES: dict[str, Any] = {
    "json_schema": dict[str, Any],
    "regex": str,
    "choice": Annotated[list[str], Meta(min_length=1)],
    "grammar": str,
}


class Constraints(TypedDict, total=False):
    """At most one may be given. None means absent."""

    response_format: Mapping[str, Any] | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None


class _NamedSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's clients and the Responses API put it here
    strict: bool | None = None


def _check_constraint(kind: str, value: Any, param: str) -> Constraint | None:
    if value is None:
        return None
    if kind != "response_format":
        return Constraint(kind, checked(value, _TYPES[kind], param), param)  # type: ignore[arg-type]
    given: _ResponseFormat = checked(value, _ResponseFormat, param)
    if given.type == "text":
        return None
    schema = given.json_schema.schema if given.json_schema else given.schema
    if schema is None and given.type == "json_schema":
        message = f"Invalid {param}: its type is json_schema, but it has no schema"
        raise RequestError(message, param=param, code="missing_required_parameter")
    strict = bool((given.json_schema or given).strict)
    return Constraint("json_schema", JSON_OBJECT if schema is None else schema, param, strict)


def take_constraint(fields: dict[str, Any], aliases: Mapping[str, str] | None = None) -> Constraint | None:
    """Removes the keys of `Constraints` and their `aliases` from `fields`, and returns the one that was given."""
    kinds = {kind: kind for kind in Constraints.__annotations__} | dict(aliases or {})
    found = list(filter(None, (_check_constraint(kind, fields.pop(name, None), name) for name, kind in kinds.items())))
    if len(found) > 1:
        raise RequestError(f"{found[1].param} cannot be combined with {found[0].param}", param=found[1].param)
    return found[0] if found else None
