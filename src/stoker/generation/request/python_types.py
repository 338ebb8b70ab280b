"""Turns the library's classes and functions into JSON schemas, and a reply's JSON back into an instance."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from stoker.errors import RequestError

_PYDANTIC_PACKAGES = ("pydantic", "pydantic_core", "annotated_types")


class _Adapter(NamedTuple):
    schema: dict[str, Any]
    parse: Callable[[str], Any]


def is_type(value: Any) -> bool:
    """True for a class, and for a type such as `list[Ticket]` or `Literal["yes", "no"]`."""
    return isinstance(value, type) or get_origin(value) is not None


def type_schema(hint: Any, name: str) -> dict[str, Any]:
    """Returns a shared schema, which the caller must not change."""
    try:
        return _adapter(hint).schema
    except Exception as error:  # An annotation may not resolve, and pydantic runs the class's own hooks.
        raise _invalid(name, error) from error


def parse_as(hint: Any, text: str) -> Any:
    """Raises whatever the type's validation raises."""
    return _adapter(hint).parse(text)


def function_tool(function: Callable[..., Any], name: str) -> dict[str, Any]:
    """Returns the tool in OpenAI's shape. A class's parameters are its fields."""
    if not getattr(function, "__name__", "").isidentifier():
        raise RequestError(f"Invalid {name}: a tool needs a name, so define it with def", param=name)
    try:
        schema = _adapter(function).schema if isinstance(function, type) else _parameters_schema(function)
    except Exception as error:
        raise _invalid(name, error) from error
    parameters = _with_root_inlined(schema)
    description = parameters.pop("description", None)
    description = description if isinstance(function, type) else inspect.getdoc(function)
    parameters.pop("title", None)
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": function.__name__, **described, "parameters": parameters}}


def _invalid(name: str, error: Exception) -> RequestError:
    reason = str(error).partition("\n")[0]
    return RequestError(f"Invalid {name}: {reason}", param=name)


def _adapter(hint: Any) -> _Adapter:
    # Only classes are cached: `Literal[1, 2]` equals `Literal[2, 1]`, and an annotation may be unhashable.
    return _class_adapter(hint) if isinstance(hint, type) else _new_adapter(hint)


def _new_adapter(hint: Any) -> _Adapter:
    if _needs_pydantic(hint, set()):
        from pydantic import TypeAdapter

        adapter = TypeAdapter(hint)
        return _Adapter(adapter.json_schema(), adapter.validate_json)
    return _Adapter(msgspec.json.schema(hint, schema_hook=_refuse_class), msgspec.json.Decoder(hint).decode)


_class_adapter = lru_cache(64)(_new_adapter)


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
    hints = get_type_hints(function, include_extras=True)
    fields: list[tuple[str, Any, Any]] = []
    notes: dict[str, dict[str, Any]] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"the parameter {name} is positional-only, and a model passes arguments by name")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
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
    schema = _with_root_inlined(_new_adapter(dataclasses.make_dataclass("Parameters", fields, kw_only=True)).schema)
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
