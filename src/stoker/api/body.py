"""Decodes a JSON request body against its route's TypedDict. The OpenAPI document is built from the same types.

A TypedDict is checked field by field, and a list of them item by item, so that an error's `param` is a path such as
`messages[0].role`. In a union of TypedDicts, the `type` field selects one. Any other type is checked as a single value.
A null field counts as absent. The markers below go into `Annotated`.
"""

import json
import operator
import typing
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from itertools import chain
from types import GenericAlias, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from stoker.checks import MAX_COUNTED_LENGTH, checked, replace_surrogates, require_at_most, unsupported
from stoker.errors import RequestError
from stoker.generation.request.keywords import JSON_KEYWORDS
from stoker.generation.request.types import CacheSalt
from stoker.json_limits import JsonBudget
from stoker.protocol.sampling import TUNING_FIELDS
from stoker.request_warnings import warn_ignored
from stoker.semaphore import SizeClassSemaphore

MAX_NESTING = 128
_parsing = SizeClassSemaphore(small=1 << 16)  # bytes

T = TypeVar("T")
# Checks a TypedDict as a single value, and keeps its null fields.
Whole = Annotated[T, "whole"]
# Leaves the check to the code that reads the field. A value that is overridden or never read is therefore accepted.
CheckedLater = Annotated[T, "later"]
Name = Annotated[str, Meta(min_length=1)]


class Alias(Struct, frozen=True):
    target: str  # It must be declared before the alias.
    overrides: bool = False  # If False, the two must agree.


class Absent(Struct, frozen=True):
    values: tuple[Any, ...]  # These mean the same as leaving the field out.


class DefaultType(Struct, frozen=True):
    infer: Callable[[dict[str, Any]], str]  # Returns the `type` of an object whose own is missing or empty.


class ModelBody(TypedDict, total=False):
    model: str


class KeepAliveBody(ModelBody, total=False):
    keep_alive: int | float | str


class GenerationBody(ModelBody, total=False):
    stream: bool
    cache_salt: CacheSalt  # The endpoint reads it.


class Schema:
    """A type annotation, parsed once for checking values."""

    def __init__(self, annotation: Any) -> None:
        if get_origin(annotation) in (Required, NotRequired):
            (annotation,) = get_args(annotation)
        self.type, *markers = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
        self.alias = next((one for one in markers if isinstance(one, Alias)), None)
        self.absent = [value for one in markers if isinstance(one, Absent) for value in one.values]
        self._infer_type = next((one.infer for one in markers if isinstance(one, DefaultType)), None)
        self._whole = "whole" in markers
        self.checked_later = "later" in markers
        self.fields: dict[str, Schema] = {}
        self.options: list[Schema] = []  # The members of a union.
        self.objects: list[Schema] = []  # The TypedDicts that a dict may match.
        self.items: Schema | None = None  # The item type, if a list may hold TypedDicts.

        outline = self.type
        if typing.is_typeddict(self.type):
            self.fields = {name: Schema(hint) for name, hint in self.type.__annotations__.items()}
            self.objects = [self]
            outline = dict[str, Any]
        elif get_origin(self.type) in (Union, UnionType):
            self.options = [Schema(option) for option in get_args(self.type)]
            self.objects = [one for option in self.options for one in option.objects]
            self.items = next((option.items for option in self.options if option.items), None)
            outline = reduce(operator.or_, (option.outline for option in self.options))
        elif get_origin(self.type) is list:
            items = Schema(*get_args(self.type))
            self.items = items if items.objects else None
            outline = GenericAlias(list, items.outline)
        limits = [one for one in markers if isinstance(one, Meta)]
        # The type that msgspec checks first. In it, every TypedDict is a plain dict.
        self.outline: Any = Annotated[outline, *limits] if limits else outline
        self._takes_text = str in (option.outline for option in self.options or [self])
        self._literals = get_args(self.type) if get_origin(self.type) is Literal else ()
        self._by_type: dict[str | None, Schema] = {}  # The key None matches any other `type`.
        for one in self.objects:
            if "type" in one.fields:
                self._by_type |= dict.fromkeys(one.fields["type"]._literals or [None], one)

    def decode(self, value: Any, name: str) -> Any:
        if type(value) is str and (self._takes_text or value in self._literals):  # The usual case, kept fast.
            return value
        return self._check_contents(_convert(value, self.outline, name), name)

    def _check_contents(self, value: Any, name: str) -> Any:
        if self.items and isinstance(value, list):
            return [self.items._check_contents(item, f"{name}[{index}]") for index, item in enumerate(value)]
        if self.objects and isinstance(value, dict):
            selected = self._select(value, name)
            if selected._whole:
                _convert(value, selected.type, name)
            else:
                selected.decode_fields(value, name)
        return value

    def decode_fields(self, values: dict[str, Any], parent: str = "") -> None:
        """Checks the declared fields in place, resolves aliases and removes absent fields."""
        for key, field in self.fields.items():
            if key not in values and key not in self.type.__required_keys__:
                continue
            value = values.get(key)
            if value in field.absent or (value is None and key not in self.type.__required_keys__):
                del values[key]
                continue
            name = f"{parent}.{key}" if parent else key
            value = value if parent else required(values, key)
            if not field.alias:
                values[key] = value if field.checked_later else field.decode(value, name)
                continue
            target = field.alias.target
            if field.alias.overrides:
                values.pop(target, None)
            merge_alias(values, target, self.fields[target].decode(value, name), name)

    def _select(self, value: dict[str, Any], name: str) -> "Schema":
        if self._infer_type and not value.get("type"):
            value["type"] = self._infer_type(value)
        if len(self.objects) == 1 and not self._infer_type:
            return self.objects[0]
        tag = _convert(value.get("type"), str, f"{name}.type")
        if (selected := self._by_type.get(tag) or self._by_type.get(None)) is None:
            raise unsupported(f"{name}.type", f"{name}.type {tag!r}")
        return selected


class BodyDecoder:
    """Decodes one route's body. A field that its type declares is never treated as unsupported or ignored.

    `unsupported` maps each field to the values that turn it off, which are accepted. `ignored` fields cannot
    change the reply, and stay in the body unchecked. Both name a nested field by its path, as in `options.mirostat`.
    Any other field is removed, with a warning.
    """

    def __init__(self, body_type: type, unsupported: Mapping[str, Any] = {}, ignored: Collection[str] = ()) -> None:
        self.schema = Schema(body_type)
        self._unsupported = unsupported
        self._ignored = ignored
        for name, hint in select(body_type.__annotations__, JSON_KEYWORDS).items():
            if hint == JSON_KEYWORDS[name]:  # The library checks its own keywords.
                self.schema.fields[name].checked_later = True
        for schema in (self.schema, *self.schema.fields.values()):
            for field in select(schema.fields, TUNING_FIELDS).values():  # It is refused only if its sampler is on.
                field.checked_later = True

    def decode(self, body: dict[str, Any]) -> Any:
        if isinstance(body, _LaxFields):
            for name, field in self.schema.fields.items():
                if name in body and not field.checked_later:
                    body[name] = checked(body[name], field.outline, name)
        self.schema.decode_fields(body)
        undeclared = {name: value for name, value in body.items() if name not in self.schema.fields}
        for name, field in self.schema.fields.items():
            if field.fields and name in body:
                undeclared |= {f"{name}.{key}": value for key, value in body[name].items() if key not in field.fields}
        reject_unsupported(undeclared, self._unsupported)
        for name, value in undeclared.items():
            if name not in self._ignored:
                body.pop(name, None)
                if value is not None and name not in self._unsupported:
                    warn_ignored(replace_surrogates(name[:64]))
        return body


class _LaxFields(dict[str, Any]):
    """A body that may hold NaN or lone surrogates. They are dealt with later, when the field can be named."""


def parse_json(body: bytes | bytearray) -> dict[str, Any]:
    """Returns the fields of a JSON object that are not null."""
    with _parsing.slot(len(body)):
        try:
            fields, kind = _parse(body)
        except RequestError:
            raise
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The request body is not valid JSON: {error}", code="invalid_json") from None
        if not isinstance(fields, dict):
            raise RequestError("The request body must be a JSON object", code="invalid_json")
        non_ascii = 0
        for name, value in fields.items():
            # Python takes up to four bytes for each character of such a string, in every copy.
            non_ascii += _check_nesting_and_count_non_ascii([name, value], name[:64])
            require_at_most(non_ascii, MAX_COUNTED_LENGTH, name[:64], "characters in strings that hold non-ASCII text")
        return kind((name, value) for name, value in fields.items() if value is not None)


def _parse(body: bytes | bytearray) -> tuple[Any, type[dict[str, Any]]]:
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    JsonBudget().spend(body)
    try:
        return msgspec.json.decode(body), dict
    except (ValueError, RecursionError):
        if len(body) > MAX_COUNTED_LENGTH and not body.isascii():  # Python's parser would make one string of it.
            raise
    # Calling a Python function for each float lets other threads run.
    return json.loads(body.decode(errors="surrogatepass"), parse_float=lambda text: float(text)), _LaxFields


def required(body: Mapping[str, Any], name: str) -> Any:
    if name not in body:
        raise RequestError(f"{name} is required", param=name, code="missing_required_parameter")
    return body[name]


def select(body: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: body[name] for name in names if name in body}


def merge_alias(body: dict[str, Any], name: str, value: Any, alias: str) -> None:
    if body.get(name) is None:
        body[name] = value
    elif value not in (None, body[name]):
        raise RequestError(f"{alias} contradicts {name}", param=alias)


def reject_unsupported(body: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    for name, off_values in fields.items():
        if body.get(name) not in (None, *off_values):
            raise unsupported(name)


def _convert(value: Any, annotation: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, annotation, str_keys=True)
    except (ValueError, OverflowError):
        return checked(value, annotation, name)  # This raises the error that the client gets.


def _check_nesting_and_count_non_ascii(values: list[Any], name: str) -> int:
    """Returns the length of the strings that hold non-ASCII text."""
    length = 0
    level: list[Any] = [values]
    for _ in range(MAX_NESTING + 1):
        children = chain.from_iterable(chain(one, one.values()) if type(one) is dict else one for one in level)
        level = []
        for child in children:
            if (kind := type(child)) is dict or kind is list:
                level.append(child)
            elif kind is str and not child.isascii():
                length += len(child)
        if not level:
            return length
    raise RequestError(f"Invalid {name}: it is nested too deeply, over {MAX_NESTING} levels", param=name)
