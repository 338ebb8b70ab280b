"""Reads types, keys and references from a JSON Schema. Since clients send anything, no value is an error."""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_STEPS = 256  # references can form cycles


class Tool(NamedTuple):
    parameters: Schema
    strict: bool = False

    def branches(self, key: str) -> list[Schema]:
        """Returns the alternative schemas for the argument `key`."""
        found = []
        for shape in branches(self.parameters, self.parameters):
            if key in (properties := properties_of(shape)):
                found += branches(properties[key], self.parameters)
        return found or branches(self.parameters.get("additionalProperties"), self.parameters)

    def listed_keys(self) -> frozenset[str]:
        return frozenset(key for shape in branches(self.parameters, self.parameters) for key in properties_of(shape))

    def required_keys(self) -> frozenset[str]:
        """Returns the keys that every alternative requires."""
        shapes = branches(self.parameters, self.parameters)
        return frozenset.intersection(*(frozenset(required_of(shape)) for shape in shapes))

    def may_be_misnested(self, arguments: dict[str, Any]) -> bool:
        """Whether the missing brace may be that of a nested object, whose later keys belong to an outer one."""
        shapes, outer = branches(self.parameters, self.parameters), arguments
        absent: set[str] = set()
        allows_any = False
        while outer and isinstance(inner := outer[last := next(reversed(outer))], dict):
            listed = {key for shape in shapes for key in properties_of(shape)}
            absent |= listed - outer.keys()
            allows_any |= not listed
            if any(allows_any or key in absent for key in list(inner)[1:]):
                return True
            parts = [properties_of(shape).get(last) for shape in shapes]
            shapes, outer = branches({"anyOf": parts}, self.parameters), inner
        return False


def properties_of(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def required_of(schema: Schema) -> list[str]:
    return list(map(str, required)) if isinstance(required := schema.get("required"), list) else []


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def types_of(branch: Schema) -> frozenset[str]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if isinstance(values, list):
        return frozenset(map(type_of, values))
    named = branch.get("type")
    types = ALL_TYPES & set(map(str, named if isinstance(named, list) else [named]))
    return (types | {"integer"} if "number" in types else types) or ALL_TYPES


def needs_quotes(branch: Schema) -> bool:
    """A grammar can enforce these keywords only on a JSON string."""
    return "pattern" in branch or "format" in branch


def resolve(reference: Any, root: Schema) -> Any:
    """Returns a `$ref`'s target, or None if it is not in `root`."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and len(step) < 10 and int(step) < len(target) else None
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def branches(schema: Any, root: Schema, visit: Callable[[Schema], object] = len) -> list[Schema]:
    """Flattens `$ref`, `anyOf`, `oneOf` and `allOf`. Calls `visit` with each schema that it reads."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            break
        if not isinstance(current := pending.pop(), dict):
            found.append({})
            continue
        visit(current)
        if "type" in current:
            found.append(current)
        elif "$ref" in current:
            pending.append(resolve(current["$ref"], root))
        elif isinstance(parts := current.get("anyOf") or current.get("oneOf") or current.get("allOf"), list):
            pending += parts
        else:
            found.append(current)
    return found or [{}]
