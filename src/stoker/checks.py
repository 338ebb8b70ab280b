"""Checks on a caller's values. Each raises a RequestError that names the field."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from stoker.errors import RequestError
from stoker.request_warnings import warn

MAX_COUNTED_LENGTH = 8 << 20
MAX_PROMPT_TOKENS = 1 << 21  # in all of a request's prompts or inputs
_SURROGATE = re.compile("[\ud800-\udfff]")


def checked(value: Any, schema: Any, name: str) -> Any:
    """Returns a copy of `value` that fits `schema`. A lone surrogate becomes U+FFFD, with a warning."""
    try:
        value = msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_plain)
        if _is_json(value):
            return msgspec.convert(value, schema, str_keys=True)
        converted = msgspec.convert(_repaired(value, name), schema, str_keys=True)
        return msgspec.json.decode(msgspec.json.encode(converted), type=schema)
    except RecursionError:
        reason = "it is nested too deeply"
    except (ValueError, TypeError, OverflowError) as error:
        reason = str(error).replace("`$", f"`{name}")
    raise RequestError(f"Invalid {name}: {reason}", param=name)


def replace_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def _repaired(value: Any, name: str) -> Any:
    """JavaScript clients cut strings between the halves of an emoji, and send the result with every later turn."""
    if isinstance(value, dict):
        return {_repaired(key, name): _repaired(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_repaired(item, name) for item in value]
    if isinstance(value, str) and _SURROGATE.search(value):
        warn("repaired_text", name, f"{name} holds a lone surrogate, which was replaced with U+FFFD")
        return replace_surrogates(value)
    return value


def _is_json(value: Any) -> bool:
    """Returns whether writing it as JSON would change nothing. That would copy every string and number twice."""
    unread: list[Iterable[Any]] = [[value]]
    while unread:
        for one in unread.pop():
            kind = type(one)
            if kind is float:
                if not math.isfinite(one):
                    return False
            elif kind is str:
                if not one.isascii() and _SURROGATE.search(one):
                    return False
            elif kind is list:
                unread.append(one)
            elif kind is dict and all(type(key) is str for key in one):
                unread += one, one.values()
            elif not (one is None or kind is bool or (kind is int and one.bit_length() <= 64)):
                return False
    return True


def _plain(value: Any) -> Any:
    """The library's callers often pass numpy arrays, torch tensors or an SDK's message objects."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence):
        return str(value) if isinstance(value, str) else list(value)
    raise TypeError(f"{type(value).__name__} is not a JSON value")


def unsupported(name: str, what: str | None = None) -> RequestError:
    return RequestError(f"{what or name} is not supported", param=name, code="unsupported_parameter")


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    """Refuses an unknown keyword, and suggests the nearest known one."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, 1)
            message = f"{name} is not supported" + (f"; did you mean {close[0]}?" if close else "")
            raise RequestError(message, param=name, code="unsupported_parameter")


def require(condition: object, name: str, rule: str) -> None:
    if not condition:
        raise RequestError(f"{name} {rule}", param=name)


def require_absent(holder: object, names: Iterable[str], prefix: str = "", where: str = "") -> None:
    for name in names:
        value = getattr(holder, name)
        if value is not False and value not in (None, []):
            message = f"{prefix}{name} is not supported{where}"
            raise RequestError(message, param=prefix + name, code="unsupported_parameter")


def countable(text: str, name: str) -> str:
    """Limits a text that no context bounds."""
    require_at_most(len(text), MAX_COUNTED_LENGTH, name, "characters")
    return text


def require_at_most(count: int, limit: int, name: str, unit: str) -> None:
    if count > limit:
        raise RequestError(f"{name} is over the limit of {limit:,} {unit}", param=name, code="request_too_large")
