"""Fits tools to a template, so that the prompt shows all of their definitions.

Some templates write a schema in a notation of their own, and omit what it lacks. They get a simplified schema, and the
keywords that they still omit are added to a description as JSON.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stoker.text.capabilities import TemplateCapabilities
from stoker.text.schemas import Schema
from stoker.text.simple_schemas import Simplifier, TooComplexError
from stoker.text.template import Message

NO_PARAMETERS: Schema = {"type": "object", "properties": {}}
# A template may skip an argument that is named like a keyword. Such a name has this suffix while it is rendered.
NAME_SUFFIX = f" {secrets.token_hex(6)}"
_OPTIONAL_KEYWORDS = ("enum", "items", "properties", "required", "nullable", "default")  # a template may show these
_KEYWORD_NAMES = ("type", "description", *_OPTIONAL_KEYWORDS)
_WORD = re.compile(r"null|\w+")  # "nullable" counts as "null"


def normalize_tool(function: Message, capabilities: TemplateCapabilities) -> Message:
    """Makes a tool give the same prompt from every dialect."""
    defaults = {"description": "", "parameters": NO_PARAMETERS}
    fields = {key: function.get(key) for key in ("name", *defaults)}
    if None in fields.values() and not capabilities.takes_bare_tools:
        fields = {key: defaults[key] if value is None else value for key, value in fields.items()}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def fit_tools(tools: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """The caller removes `NAME_SUFFIX` from the rendered text."""
    simplifier = Simplifier()
    return [tool | {"function": _fit_function(tool["function"], simplifier, capabilities)} for tool in tools]


def _fit_function(function: Message, simplifier: Simplifier, capabilities: TemplateCapabilities) -> Message:
    given = function.get("parameters") or NO_PARAMETERS
    printed = capabilities.prints_schemas if given.get("properties") else capabilities.prints_bare_schemas
    if printed or not any(value for key, value in given.items() if key != "type"):
        return function
    if not capabilities.shows_arguments:
        return _with_note(function, given)
    try:
        rest = _with_suffixes(simplifier.simplify(given))
    except TooComplexError:
        return _with_note(function, given)

    rest.pop("type", None)
    arguments = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
    fitted = {name: _fit_argument(name, schema, capabilities) for name, schema in arguments.items()}
    parameters = NO_PARAMETERS | {"properties": {name: one for name, one in fitted.items() if one is not None}}
    if isinstance(rest.get("required"), list):
        parameters["required"] = rest.pop("required")
    if omitted := {name: arguments[name] for name, one in fitted.items() if one is None}:
        rest["properties"] = omitted
    return _with_note(function | {"parameters": parameters}, rest)


def _fit_argument(name: str, schema: Schema, capabilities: TemplateCapabilities) -> Schema | None:
    """Renders the argument with one more keyword at a time. Returns None if the template cannot show it at all."""
    kept: Schema = {key: schema[key] for key in ("type", "description") if key in schema}
    omitted = {key: value for key, value in schema.items() if key not in kept}
    optional = [key for key in _OPTIONAL_KEYWORDS if key in schema]
    if not optional and isinstance(kept.get("type"), str) and isinstance(kept.get("description"), str):
        return _with_note(kept, omitted)  # `shows_arguments` has already tested such an argument.
    text = capabilities.render_arguments({name: kept})
    if not _gained_words(capabilities.prompt_without_arguments, text, {"properties": {name: kept}}):
        return None
    for key in optional:
        longer = capabilities.render_arguments({name: kept | {key: schema[key]}})
        if longer not in ("", text):
            if _gained_words(text, longer, {key: schema[key]}):
                del omitted[key]
            kept[key], text = schema[key], longer
    return _with_note(kept, omitted)


def _with_note(described: Message, keywords: Schema) -> Message:
    """Adds the keywords to the description, as JSON."""
    if not keywords:
        return described
    note = f"JSON Schema: {json.dumps(keywords, ensure_ascii=False)}"
    return described | {"description": f"{described.get('description', '')} {note}".lstrip()}


def _gained_words(before: str, after: str, schema: Schema) -> bool:
    """Whether a rendering has gained all the words of the schema."""
    return bool(after) and _words(" ".join(_texts(schema))) <= _words(after) - _words(before)


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(text.lower()))


def _texts(schema: Schema) -> Iterator[str]:
    """Yields the texts that any notation must show. It may spell a single type and `required` in its own way."""
    for key, value in schema.items():
        if key == "properties" and isinstance(value, dict):
            for name, one in value.items():
                yield name
                yield from _texts(one)
        elif key == "items" and isinstance(value, dict):
            yield from _texts(value)
        elif key == "nullable":
            yield key if value else ""
        elif key != "required" and not (key == "type" and isinstance(value, str)):
            shown = value if key in ("description", "enum", "type") else {key: value}
            yield shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _with_suffixes(schema: Schema) -> Schema:
    def renamed(name: Any) -> Any:
        return name + NAME_SUFFIX if name in _KEYWORD_NAMES else name

    schema = dict(schema)
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {renamed(name): _with_suffixes(one) for name, one in properties.items()}
    if isinstance(schema.get("required"), list):
        schema["required"] = list(map(renamed, schema["required"]))
    if isinstance(schema.get("items"), dict):
        schema["items"] = _with_suffixes(schema["items"])
    return schema
