"""Rewrites `oneOf` as `anyOf`. llguidance takes `oneOf` only if it can prove the two equal without references."""

from typing import Any

from stoker.generation.input.grammars.schemas import Unenforced
from stoker.generation.input.grammars.subschemas import Resolver, add_condition, subschemas
from stoker.text.schemas import Schema, properties_of, required_of, types_of


def relax_one_of(resolver: Resolver) -> list[Unenforced]:
    """Changes the resolver's root in place. Returns each `oneOf` whose parts may overlap, which `anyOf` allows."""
    found = [(path, schema) for path, schema in subschemas(resolver.root) if isinstance(schema.get("oneOf"), list)]
    unenforced = [Unenforced("oneOf", path) for path, schema in found if not _has_exclusive_options(schema, resolver)]
    for _, schema in found:
        options = schema.pop("oneOf")
        if schema.setdefault("anyOf", options) is not options:
            add_condition(schema, {"anyOf": options})
    return unenforced


def _has_exclusive_options(schema: Schema, resolver: Resolver) -> bool:
    """True if no value can match two parts of `oneOf`, because their types differ or a required key's values do."""
    parts = [resolver.branches(part) for part in schema["oneOf"]]
    if _are_disjoint([{kind for option in part for kind in types_of(option)} for part in parts]):
        return True
    return any(_are_disjoint([_tag_values(part, tag, resolver) for part in parts]) for tag in _tags(parts))


def _tags(parts: list[list[Schema]]) -> set[str]:
    options = [option for part in parts for option in part]
    if any(types_of(option) != {"object"} for option in options):
        return set()
    return set.intersection(*(set(required_of(option)) for option in options))


def _tag_values(part: list[Schema], tag: str, resolver: Resolver) -> set[str] | None:
    lists = [resolver.listed_values(properties_of(option).get(tag)) for option in part]
    return None if None in lists else {repr(value) for values in lists for value in values or ()}


def _are_disjoint(sets: list[Any]) -> bool:
    return None not in sets and sum(map(len, sets)) == len(set().union(*sets))
