"""Rewrites a JSON Schema without `$ref` and unions where it can, for templates that understand neither."""

import json
from typing import Any

from stoker.text.schemas import Schema, resolve, type_of

MAX_SIZE = 1 << 20  # characters, for all the schemas of a request
_SCHEMA_SIZE = 512  # what each subschema costs beside its text, which bounds their number
_MAX_DEPTH = 32
_SKIPPED = ("$defs", "definitions", "title", "$schema", "$id", "$comment")
_UNIONS = ("anyOf", "oneOf")
_NESTED = ("properties", "items", "additionalProperties", "allOf", *_UNIONS)


class TooComplexError(Exception):
    """A schema is too deep, or the request's schemas are too large once their references are expanded."""


class Simplifier:
    """Simplifies the schemas of one request, which share `MAX_SIZE`."""

    def __init__(self) -> None:
        self._size = 0
        self._root: Schema = {}

    def simplify(self, root: Schema) -> Schema:
        """A reference stays only if it leads nowhere, or to a schema that encloses it."""
        self._root = root
        return self._simplify(root, ("#",))

    def _simplify(self, schema: Any, path: tuple[str, ...]) -> Schema:
        """`path` has an entry for each enclosing schema: the reference that led to it, or an empty string."""
        schema = schema if isinstance(schema, dict) else {}
        own = {key: value for key, value in schema.items() if _is_informative(key, value)}
        nested = [key for key in own if _holds_schemas(key, own[key])]
        self._spend({key: own[key] for key in own if key not in nested}, len(path))
        inner = (*path, "")
        for key in nested:
            if key == "properties":
                self._spend(list(own[key]), len(path))
                own[key] = {name: self._simplify(one, inner) for name, one in own[key].items()}
            elif isinstance(own[key], dict):
                own[key] = self._simplify(own[key], inner)
            else:
                own[key] = [self._simplify(one, inner) for one in own[key]]
        if "const" in own:
            own["enum"] = [own.pop("const")]
        if isinstance(own.get("enum"), list) and "type" not in own:
            own["type"] = list(dict.fromkeys(map(type_of, own["enum"])))

        parts = own.pop("allOf") if isinstance(own.get("allOf"), list) else []
        parts += [_union(own.pop(key)) for key in _UNIONS if isinstance(own.get(key), list)]
        if (reference := own.pop("$ref", None)) is not None:
            parts.append(self._follow(reference, path))
        return _intersection([_with_nullable(own), *parts])

    def _follow(self, reference: Any, path: tuple[str, ...]) -> Schema:
        target = resolve(reference, self._root)
        if target is not None and reference not in path:
            return self._simplify(target, (*path, reference))
        typed = isinstance(target, dict) and isinstance(target.get("type"), str)
        return {"$ref": reference} | ({"type": target["type"]} if typed else {})

    def _spend(self, value: Any, depth: int) -> None:
        if self._size <= MAX_SIZE:
            self._size += _SCHEMA_SIZE + len(json.dumps(value, ensure_ascii=False))
        if self._size > MAX_SIZE or depth > _MAX_DEPTH:
            raise TooComplexError


def _holds_schemas(key: str, value: Any) -> bool:
    return key in _NESTED and (isinstance(value, dict) or (isinstance(value, list) and key != "properties"))


def _is_informative(key: str, value: Any) -> bool:
    """Whether a keyword tells a model anything about the arguments that it should write."""
    if key in (*_NESTED, "required"):
        return not isinstance(value, bool) and value not in ([], {})
    return key not in _SKIPPED and (key, value) != ("default", None)


def _with_nullable(schema: Schema) -> Schema:
    """Moves "null" from a list of types to OpenAPI's `nullable`, since templates understand only a single type."""
    if not isinstance(types := schema.get("type"), list):
        return schema
    others = [one for one in types if one != "null"] or types
    return (
        schema | {"type": others[0] if len(others) == 1 else others} | ({"nullable": True} if others != types else {})
    )


def _union(branches: list[Schema]) -> Schema:
    others = [one for one in branches if one != {"type": "null"}] or branches
    nullable = {"nullable": True} if len(others) < len(branches) else {}
    if len(others) == 1:
        return others[0] | nullable
    if not all(isinstance(one.get("type"), str) for one in others):
        return {"anyOf": others} | nullable
    union = _with_nullable({"type": list(dict.fromkeys(one["type"] for one in others))}) | nullable
    if all(one.keys() == {"type", "enum"} and isinstance(one["enum"], list) for one in others):
        return union | {"enum": [value for one in others for value in one["enum"]]}
    return union if all(len(one) == 1 for one in others) else union | {"anyOf": others}


def _intersection(parts: list[Schema]) -> Schema:
    """Merges the parts. Keywords that conflict with an earlier part's go under `allOf`."""
    merged: Schema = {}
    conflicts = []
    for part in parts:
        for key, value in part.items():
            known: Any = merged.setdefault(key, value)
            if known == value:
                continue
            kind = type(known) if type(known) is type(value) else None
            if key == "description" and kind is str:
                merged[key] = f"{known} {value}"
            elif key == "required" and kind is list:
                merged[key] = known + value
            elif key == "properties" and kind is dict and set(value).isdisjoint(known):
                merged[key] = known | value
            else:
                conflicts.append({key: value})
    if conflicts:
        merged["allOf"] = [{"allOf": merged["allOf"]}, *conflicts] if "allOf" in merged else conflicts
    return merged
