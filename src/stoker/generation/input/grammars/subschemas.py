"""Walks the subschemas of a JSON schema, and follows its references."""

from collections.abc import Callable, Iterator
from typing import Any

from stoker.text.schemas import Schema, branches, resolve

COMBINATIONS = ("allOf", "anyOf", "oneOf")
_MAPS = ("properties", "patternProperties")
_ITEMS = ("items", "prefixItems", "additionalItems")
_MAX_PATH = 256


class Resolver:
    """Follows references. Many can lead to one large schema, so `spend` gets the size of each schema that is read."""

    def __init__(self, root: Schema, spend: Callable[[int], None]) -> None:
        self.root = root
        self._spend = spend

    def branches(self, schema: Any) -> list[Schema]:
        return branches(schema, self.root, lambda visited: self._spend(_size(visited)))

    def listed_values(self, schema: Any) -> list[Any] | None:
        """Returns the values among which a schema chooses, or None unless it lists them."""
        values: list[Any] = []
        for option in () if schema is False else self.branches(schema):
            if "const" in option:
                values.append(option["const"])
            elif isinstance(option.get("enum"), list):
                values += option["enum"]
            elif option.get("type") in ("boolean", "null"):
                values += [True, False] if option["type"] == "boolean" else [None]
            else:
                return None
        return values


def _size(schema: Schema) -> int:
    """Estimates the characters in a schema without its subschemas."""
    return sum(len(key) + (len(value) if isinstance(value, str | list) else 0) for key, value in schema.items())


def subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Yields each schema that `root` uses, with its path. The caller may change it before its parts are read."""
    pending: list[tuple[str, Any]] = [("#", root)]
    seen = set()
    while pending:
        path, schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield path, schema
        parts = [(f"{path}/{name}"[:_MAX_PATH], holder[key]) for name, holder, key in slots(schema)]
        if isinstance(reference := schema.get("$ref"), str):
            parts.append((reference[:_MAX_PATH], resolve(reference, root)))
        pending += reversed(parts)


def slots(schema: Schema) -> Iterator[tuple[str, Any, Any]]:
    """Yields the relative path, the container and the key of each direct part."""
    for keyword in (*_MAPS, *_ITEMS, *COMBINATIONS, "additionalProperties"):
        value = schema.get(keyword)
        if isinstance(value, list):
            yield from ((f"{keyword}/{index}", value, index) for index in range(len(value)))
        elif isinstance(value, dict) and keyword in _MAPS:
            yield from ((f"{keyword}/{key}", value, key) for key in value)
        elif isinstance(value, dict):
            yield keyword, schema, keyword


def add_condition(schema: Schema, condition: Schema) -> None:
    if isinstance(conditions := schema.setdefault("allOf", []), list):
        conditions.append(condition)
