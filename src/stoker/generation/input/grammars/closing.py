"""Closes objects to the keys that their schema lists, since a small model would otherwise invent keys without end."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stoker.generation.input.grammars.subschemas import COMBINATIONS, slots
from stoker.text.schemas import Schema, properties_of, required_of, resolve

_OWN_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties", "items"}
_MAX_STEPS = 200_000  # References can combine a few schemas in very many ways.


def close_objects(root: Schema) -> None:
    """Adds `additionalProperties: false` in place, wherever it is absent beside `properties`.

    Several schemas can apply to one object, as with `allOf`. Each of them then also lists the keys of the others.
    """
    schemas: dict[int, Schema] = {}
    keys: dict[int, dict[str, bool]] = defaultdict(dict)
    left_open: set[int] = set()
    seen = set()
    pending: list[list[Any]] = [[root]]  # Each entry holds the schemas that apply to one value.
    steps = 0
    while pending:
        entry = [schema for schema in pending.pop() if isinstance(schema, dict)]
        if (identity := frozenset(map(id, entry))) in seen:
            continue
        seen.add(identity)
        if len(entry) == 1 and _only_delegates(entry[0]):
            pending += ([part] for part in _combined(entry[0], root))
            continue
        group = _with_combined(entry, root)
        listed = dict.fromkeys((key for one in group for key in (*properties_of(one), *required_of(one))), True)
        closable = [
            one for one in group if isinstance(one.get("properties"), dict) and "additionalProperties" not in one
        ]
        if (steps := steps + len(group) + len(listed) * (1 + len(closable))) > _MAX_STEPS:
            return
        if any(_needs_other_keys(one, len(listed), closable) for one in group):
            left_open.update(map(id, closable))
        for schema in closable:
            schemas[id(schema)] = schema
            keys[id(schema)] |= listed
        pending += _children(group)
    for identifier in schemas.keys() - left_open:
        properties = schemas[identifier]["properties"]
        properties |= {key: True for key in keys[identifier] if key not in properties}
        schemas[identifier]["additionalProperties"] = False


def _only_delegates(schema: Schema) -> bool:
    """True if the schema just refers to another or offers alternatives, so that each can be closed on its own."""
    count = len(_parts(schema, "allOf")) + len(schema.keys() & {"$ref", "anyOf", "oneOf"})
    return count == 1 and not schema.keys() & {*_OWN_KEYWORDS, "prefixItems", "const", "enum"}


def _parts(schema: Schema, keyword: str) -> list[Any]:
    return parts if isinstance(parts := schema.get(keyword), list) else []


def _combined(schema: Schema, root: Schema) -> list[Any]:
    """Returns the schemas that apply to the same value as this one, through a combination or a reference."""
    parts = [part for keyword in COMBINATIONS for part in _parts(schema, keyword)]
    return [*parts, resolve(schema["$ref"], root)] if "$ref" in schema else parts


def _with_combined(schemas: list[Schema], root: Schema) -> list[Schema]:
    found: dict[int, Schema] = {}
    pending = schemas[::-1]
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += _combined(schema, root)[::-1]
    return list(found.values())


def _needs_other_keys(schema: Schema, listed: int, closable: list[Schema]) -> bool:
    reference, least = str(schema.get("$ref", "#")), schema.get("minProperties")
    return (
        schema.get("additionalProperties", False) is not False
        or ("patternProperties" in schema and any(one is not schema for one in closable))
        or ("patternProperties" not in schema and isinstance(least, int) and least > listed)
        or bool(schema.keys() & {"const", "enum"})
        or not (reference == "#" or reference.startswith("#/"))  # Its target is unknown here.
    )


def _children(group: list[Schema]) -> Iterator[list[Any]]:
    """Yields the schemas that apply to each member or item."""
    children = defaultdict(list)
    for schema in group:
        for name, holder, key in slots(schema):
            if not name.startswith(COMBINATIONS):
                children[name].append(holder[key])
    yield from children.values()
