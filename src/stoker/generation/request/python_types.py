"""Turns the library's classes and functions into JSON schemas, and a reply's JSON back into an instance."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from stoker.errors import RequestError

_PYDANTIC_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")


class _Codec(NamedTuple):
    schema: dict[str, Any]
    parse: Callable[[str], Any]


def is_type(value: Any) -> bool:
    """True for a class, and for a type such as `list[Ticket]` or `Literal["yes", "no"]`."""
    return isinstance(value, type) or get_origin(value) is not None


def type_schema(hint: Any, name: str) -> dict[str, Any]:
    """Returns a shared schema, which the caller must not change."""
    try:
        return _codec(hint).schema
    except Exception as error:  # An annotation may not resolve, and pydantic runs the class's own hooks.
        raise _invalid(name, error) from error


def parse_as(hint: Any, text: str) -> Any:
    """Raises whatever the type's validation raises."""
    return _codec(hint).parse(text)


def function_tool(function: Callable[..., Any], name: str) -> dict[str, Any]:
    """Returns the tool in OpenAI's shape. A class's parameters are its fields."""
    if not getattr(function, "__name__", "").isidentifier():
        raise RequestError(f"Invalid {name}: a tool needs a name, so define it with def", param=name)
    try:
        schema = _codec(function).schema if isinstance(function, type) else _parameters_schema(function)
    except Exception as error:
        raise _invalid(name, error) from error
    parameters = _with_root_inlined(schema)
    if parameters.get("type") != "object":
        raise RequestError(f"Invalid {name}: a class that is a tool needs named fields", param=name)
    description = parameters.pop("description", None)
    description = description if isinstance(function, type) else inspect.getdoc(function)
    parameters.pop("title", None)
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": function.__name__, **described, "parameters": parameters}}


def _invalid(name: str, error: Exception) -> RequestError:
    reason = str(error).partition("\n")[0]
    if isinstance(error, NameError):  # `from __future__ import annotations` leaves only the module's names to look in.
        reason += "; a type in an annotation must be defined or imported at the top level of its module"
    return RequestError(f"Invalid {name}: {reason}", param=name)


def _codec(hint: Any) -> _Codec:
    # Only classes are cached: `Literal[1, 2]` equals `Literal[2, 1]`, and an annotation may be unhashable.
    return _class_codec(hint) if isinstance(hint, type) else _new_codec(hint)


def _new_codec(hint: Any) -> _Codec:
    if _needs_pydantic(hint, set()):
        from pydantic import TypeAdapter

        adapter = TypeAdapter(hint)
        return _Codec(adapter.json_schema(), adapter.validate_json)
    return _Codec(msgspec.json.schema(hint, schema_hook=_refuse_class), msgspec.json.Decoder(hint).decode)


_class_codec = lru_cache(64)(_new_codec)


def _refuse_class(cls: type) -> dict[str, Any]:
    raise TypeError(f"{cls.__name__} has no JSON schema; use a pydantic model, a dataclass or a msgspec struct")


def _is_from_pydantic(value: Any) -> bool:
    cls = value if isinstance(value, type) else type(value)
    return cls.__module__.partition(".")[0] in _PYDANTIC_PACKAGES or hasattr(cls, "__pydantic_validator__")


def _needs_pydantic(hint: Any, seen: set[type]) -> bool:
    """msgspec would refuse a pydantic model at any depth, and would silently skip pydantic's constraints."""
    if _is_from_pydantic(hint):
        return True
    parts = [origin, *get_args(hint)] if (origin := get_origin(hint)) else []
    if isinstance(hint, type) and hint not in seen:
        seen.add(hint)
        parts += get_type_hints(hint, include_extras=True).values()
        parts += [field.default for field in dataclasses.fields(hint)] if dataclasses.is_dataclass(hint) else []
    return any(_needs_pydantic(part, seen) for part in parts)


def _parameters_schema(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    # The other annotations, such as the return type, may name what is imported only for type checkers.
    annotations = {name: one.annotation for name, one in parameters.items() if one.annotation is not one.empty}
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    hints = get_type_hints(SimpleNamespace(__annotations__=annotations), namespace, include_extras=True)
    fields: list[tuple[str, Any, Any]] = []
    notes: dict[str, dict[str, Any]] = {}
    for name, parameter in parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"the parameter {name} is positional-only, and a model passes arguments by name")
        hint, default = hints.get(name, Any), parameter.default
        metadata = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        description = " ".join(one for one in metadata if isinstance(one, str))
        notes[name] = {"description": description} if description else {}
        if default is parameter.empty:
            field = dataclasses.field()
        elif _is_from_pydantic(default) and not hasattr(default, "__pydantic_validator__"):  # `Field(...)`
            hint, field = Annotated[hint, default], dataclasses.field()
        else:
            field = dataclasses.field(default_factory=object)  # A dataclass refuses a mutable default.
            with suppress(TypeError):  # A default that is not JSON, such as a sentinel, is not shown.
                notes[name]["default"] = msgspec.to_builtins(default)
        fields.append((name, hint, field))
    schema = _with_root_inlined(_new_codec(dataclasses.make_dataclass("Parameters", fields, kw_only=True)).schema)
    return schema | {"properties": {name: one | notes.get(name, {}) for name, one in schema["properties"].items()}}


def _with_root_inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with the properties at its top, where templates look for them."""
    if not (reference := schema.get("$ref")):
        return dict(schema)
    definitions = dict(schema["$defs"])
    key = reference.rpartition("/")[2]
    root: dict[str, Any] = dict(definitions[key])
    if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):  # A recursive class refers to itself.
        del definitions[key]
    return root | ({"$defs": definitions} if definitions else {})
