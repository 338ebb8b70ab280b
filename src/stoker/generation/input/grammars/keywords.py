"""Translates the JSON Schema keywords that llguidance refuses, or accepts without enforcing them."""

import json
from itertools import permutations
from typing import Any

from stoker.generation.input.grammars.schemas import UnenforceableError, Unenforced
from stoker.generation.input.grammars.subschemas import COMBINATIONS, Resolver, add_condition, slots, subschemas
from stoker.protocol.compilation import MAX_GRAMMAR_LENGTH
from stoker.text.schemas import Schema, properties_of, required_of, types_of

_MAX_UNIQUE = 4  # `uniqueItems` is enforced by listing each possible array, and 4 values make 65 of them.
_LARGEST_FLOAT = 1.79e308

_ANNOTATIONS = {
    "title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly", "$comment",
    "contentEncoding", "contentMediaType", "contentSchema", "discriminator", "nullable", "$recursiveAnchor",
}  # fmt: skip
_ANY: tuple[Any, ...] = (True, {})  # the schemas that allow any value
# For each keyword that llguidance lacks: the type that it applies to, and its values that restrict nothing.
_UNSUPPORTED: dict[str, tuple[str | None, tuple[Any, ...]]] = {
    "uniqueItems": ("array", (False,)),
    "contains": ("array", ()),
    "unevaluatedItems": ("array", _ANY),
    "propertyNames": ("object", _ANY),
    "unevaluatedProperties": ("object", _ANY),
    "dependentRequired": ("object", ({},)),
    "dependentSchemas": ("object", ({},)),
    "dependencies": ("object", ({},)),
    "not": (None, (False,)),
    "if": (None, ()),
    "$dynamicRef": (None, ()),
    "$recursiveRef": (None, ()),
}
_MODIFIERS = ("then", "else", "minContains", "maxContains", "$dynamicAnchor")  # These restrict nothing alone.

_NATIVE_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UNRESTRICTED_FORMATS = {"path", "file-path", "directory-path", "binary", "password"}
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%s[0-9a-fA-F]{3}-%s[0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
_BASE64 = "^(?:X{4})*(?:X{2}==|X{3}=)?$"
_FORMAT_PATTERNS = {
    "uuid": _UUID % ("[0-9a-fA-F]", "[0-9a-fA-F]"),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    "base64": _BASE64.replace("X", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("X", "[A-Za-z0-9_-]"),
}


def translate_keywords(resolver: Resolver) -> list[Unenforced]:
    """Changes the resolver's root in place. A value of the wrong type is left for llguidance to refuse."""
    root = resolver.root
    unenforced = []
    has_ids = False
    growth = 0
    for path, schema in subschemas(root):
        has_ids |= "$id" in schema or "id" in schema
        unenforced += [Unenforced(one, path, refuses_strict=False) for one in _apply_annotations(schema, resolver)]
        copies_values = schema.keys() & {"propertyNames", "uniqueItems"}
        unenforced += [Unenforced(keyword, path) for keyword in _remove_unsupported(schema, resolver)]
        growth += len(json.dumps([schema.get("enum"), schema.get("allOf")])) if copies_values else 0
        if growth > MAX_GRAMMAR_LENGTH:
            raise UnenforceableError(f"it expands beyond the limit of {MAX_GRAMMAR_LENGTH:,} characters")
        for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
            if isinstance(bound := schema.get(keyword), float) and sign * bound >= _LARGEST_FLOAT:
                del schema[keyword]
        for _, holder, key in slots(schema):
            if isinstance(part := holder[key], dict) and part.get("not") in _ANY:
                holder[key] = False
        # llguidance counts a key again each time that it is repeated, unless `properties` lists it.
        least = schema.get("minProperties")
        takes_others = schema.get("additionalProperties", "properties" not in schema) is not False
        if isinstance(least, int) and least > 1 and (takes_others or "patternProperties" in schema):
            unenforced.append(Unenforced("minProperties", path, refuses_strict=False))
    if not has_ids:
        root.pop("$schema", None)  # Under an old draft, llguidance ignores newer keywords such as `const`.
    return unenforced


def _apply_annotations(schema: Schema, resolver: Resolver) -> list[str]:
    """Removes the annotations. Returns those that describe a value in a way that is not enforced."""
    unenforced = ["contentSchema"] * (schema.get("contentSchema", True) not in _ANY)
    if schema.get("nullable") is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    if isinstance(given := schema.get("discriminator"), dict) and isinstance(tag := given.get("propertyName"), str):
        for option in _union_branches(schema, resolver):  # pydantic needs the tag even where it has a default.
            if tag in properties_of(option) and tag not in required_of(option):
                option["required"] = [*required_of(option), tag]
    if isinstance(name := schema.get("format"), str) and name not in _NATIVE_FORMATS:
        del schema["format"]
        if "string" in types_of(schema) and name not in _UNRESTRICTED_FORMATS and "pattern" not in schema:
            if name in _FORMAT_PATTERNS:
                schema["pattern"] = _FORMAT_PATTERNS[name]
            elif "allOf" not in schema:  # zod puts several patterns there.
                unenforced.append("format")
    for keyword in schema.keys() & _ANNOTATIONS:
        del schema[keyword]
    return unenforced


def _remove_unsupported(schema: Schema, resolver: Resolver) -> list[str]:
    """Returns the removed keywords that restricted the value and have no exact translation."""
    unenforced = []
    for keyword in [keyword for keyword in schema if keyword in _UNSUPPORTED]:
        kind, neutral = _UNSUPPORTED[keyword]
        value = schema.pop(keyword)
        applies = value not in neutral and (kind is None or kind in types_of(schema))
        if applies and not _translate(keyword, value, schema, resolver):
            unenforced.append(keyword)
    for keyword in _MODIFIERS:
        schema.pop(keyword, None)
    return unenforced


def _translate(keyword: str, value: Any, schema: Schema, resolver: Resolver) -> bool:
    """Adds what llguidance can enforce in the keyword's place, and returns whether the translation is exact."""
    if keyword == "propertyNames":
        return _restrict_names(schema, value, resolver)
    if keyword == "uniqueItems":
        return _list_unique_arrays(schema, resolver)
    if keyword == "if":
        return schema.get("then", True) in _ANY and schema.get("else", True) in _ANY
    if keyword == "contains" and schema.get("minContains") != 0:
        schema.setdefault("minItems", 1)
    if keyword.startswith("unevaluated") and not schema.keys() & {*COMBINATIONS, "$ref", "then", "else"}:
        schema.setdefault("items" if keyword == "unevaluatedItems" else "additionalProperties", value)
        return True
    return False


def _restrict_names(schema: Schema, names: Any, resolver: Resolver) -> bool:
    options = resolver.branches(names)
    if len(options) != 1 or names is False:
        values = resolver.listed_values(names)
        rule: Schema = {"enum": values} if values is not None else {"anyOf": options}
    else:
        rule = {key: value for key, value in options[0].items() if key not in _ANNOTATIONS and key != "type"}
    if "format" in rule and ("pattern" in rule or str(rule["format"]) in (*_FORMAT_PATTERNS, *_UNRESTRICTED_FORMATS)):
        rule.setdefault("pattern", _FORMAT_PATTERNS.get(str(rule.pop("format")), ""))
    keys: Schema = {}
    if (values := resolver.listed_values(rule)) is not None:
        rule.pop("const" if "const" in rule else "enum")
        keys = {"properties": dict.fromkeys(map(str, values), True)}  # pydantic lists an IntEnum's keys as numbers.
    elif "patternProperties" in schema:  # llguidance cannot intersect two patterns for keys.
        pass
    elif pattern := rule.pop("pattern", None):
        keys = {"patternProperties": {str(pattern): True}}
    elif rule.keys() & {"minLength", "maxLength"}:
        shortest, longest = rule.pop("minLength", 0), rule.pop("maxLength", "")
        keys = {"patternProperties": {f"^(?s:.{{{shortest},{longest}}})$": True}}
    if keys:
        add_condition(schema, keys | {"additionalProperties": False})
    return not rule


def _list_unique_arrays(schema: Schema, resolver: Resolver) -> bool:
    if schema.get("maxItems") in (0, 1):
        return True
    values = None if "prefixItems" in schema else resolver.listed_values(schema.get("items", True))
    if values is None:
        return False
    if len(values) > _MAX_UNIQUE or schema.get("type") != "array" or "enum" in schema:
        schema.setdefault("maxItems", len(values))
        return False
    values = [value for index, value in enumerate(values) if value not in values[:index]]
    schema["enum"] = [list(order) for count in range(len(values) + 1) for order in permutations(values, count)]
    return True


def _union_branches(schema: Schema, resolver: Resolver) -> list[Schema]:
    parts = schema.get("oneOf") or schema.get("anyOf")
    return [option for part in parts for option in resolver.branches(part)] if isinstance(parts, list) else []
