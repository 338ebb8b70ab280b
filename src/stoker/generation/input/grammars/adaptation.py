"""Turns a client's JSON schema into the nearest one that llguidance can enforce, and reports what is lost."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stoker.generation.input.grammars.closing import close_objects
from stoker.generation.input.grammars.keywords import translate_keywords
from stoker.generation.input.grammars.one_of import relax_one_of
from stoker.generation.input.grammars.regexes import split_lookaheads
from stoker.generation.input.grammars.schemas import CheckedLark, UnenforceableError, Unenforced, locate_error
from stoker.generation.input.grammars.subschemas import Resolver, add_condition, subschemas
from stoker.protocol.compilation import LimitError, check_length
from stoker.request_warnings import warn
from stoker.text.schemas import Schema, properties_of

# llguidance can enforce these keywords for only some values. Of two that conflict, the earlier is kept.
_PARTLY_SUPPORTED = (
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern", "format", "minLength",
    "maxLength", "patternProperties", "minProperties", "maxProperties",
)  # fmt: skip
# An error with these words means that llguidance lacks a feature. Any other means that the schema is invalid.
_UNSUPPORTED_ERROR = re.compile(
    "not supported|only supported|not disjoint|Unable to determine|Failed to generate|too many digits|too large"
    "|decimal literal invalid|not a Unicode scalar value|Unicode property"
)
_MAX_CONFLICTS = 4  # keywords that are removed because they fail only in combination with another subschema


def adapt_schema(lark: CheckedLark, given: Schema, *, strict: bool) -> tuple[Schema, list[Unenforced]]:
    """Raises UnenforceableError if the schema is invalid, or if it is strict and cannot be enforced."""
    schema = _copy(given)
    resolver = Resolver(schema, lark.spend)
    unenforced = translate_keywords(resolver)
    if lark.compile_error(schema):
        for path, part in subschemas(schema):
            unenforced += [Unenforced(keyword, path) for keyword in _relax(lark, part)]
    if "oneOf" in lark.compile_error(schema):
        unenforced += relax_one_of(resolver)
    if strict and (refused := next((one for one in unenforced if one.refuses_strict), None)):
        raise UnenforceableError(f"{refused} cannot be enforced. Remove it, or set strict to false")
    for _ in range(0 if strict else _MAX_CONFLICTS):
        if not _UNSUPPORTED_ERROR.search(lark.compile_error(schema)):
            break
        path, part, keyword = locate_error(schema)
        if keyword is None:
            break
        del part[keyword]
        unenforced.append(Unenforced(keyword, path))
    lark.check(schema)
    close_objects(closed := _copy(schema))
    return schema if lark.compile_error(closed) else closed, unenforced


def warn_unenforced(param: str, subject: str, unenforced: list[Unenforced]) -> None:
    for one in unenforced:
        warn("unenforced_constraint", param, f"In {subject}, {one} is not fully enforced")


def _copy(schema: Schema) -> Schema:
    try:
        check_length(len(text := json.dumps(schema)))
    except LimitError as error:
        raise UnenforceableError(str(error)) from None
    copy: Schema = json.loads(text)
    return copy


def _relax(lark: CheckedLark, schema: Schema) -> list[str]:
    """Rewrites or removes the schema's own keywords that llguidance refuses. Returns those that are now weaker."""
    given = {keyword: schema[keyword] for keyword in _PARTLY_SUPPORTED if keyword in schema}
    if not given:
        return []
    if isinstance(patterns := given.get("patternProperties"), dict):
        given["patternProperties"] = dict.fromkeys(patterns, True)
    kept: Schema = {keyword: schema[keyword] for keyword in ("type", "required") if keyword in schema}
    kept["properties"] = dict.fromkeys(properties_of(schema), True)
    kept["additionalProperties"] = schema.get("additionalProperties") is not False
    if not lark.compile_error(kept | given, probe=True):
        return []
    unenforced = []
    for keyword, value in given.items():
        change, exact = _best_form(lark, kept, keyword, value)
        kept |= change
        unenforced += [keyword] * (not exact)
        if keyword not in change:
            del schema[keyword]
            if keyword == "patternProperties":  # The keys that matched must remain possible.
                schema["additionalProperties"] = True
        elif keyword == "pattern":
            schema[keyword] = change[keyword]
            for condition in change.get("allOf", ()):
                add_condition(schema, condition)
    return unenforced


def _best_form(lark: CheckedLark, kept: Schema, keyword: str, value: Any) -> tuple[Schema, bool]:
    """Returns the keyword's first form that compiles, and whether it is exact. An invalid keyword is kept."""
    for change, exact in _forms(keyword, value):
        if not (error := lark.compile_error(kept | change, probe=True)):
            return change, exact
    return ({}, False) if _UNSUPPORTED_ERROR.search(error) else (change, True)


def _forms(keyword: str, value: Any) -> Iterator[tuple[Schema, bool]]:
    yield {keyword: value}, True
    if keyword == "pattern" and isinstance(value, str):
        (pattern, *lookaheads), exact = split_lookaheads(value)
        if lookaheads:
            yield {keyword: pattern, "allOf": [{keyword: one} for one in lookaheads]}, exact
        yield {keyword: pattern}, exact and not lookaheads
