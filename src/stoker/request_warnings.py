"""Warnings, which say how the serving of a request differed from what it asked.

Any code that prepares a request may call `warn`. The endpoint, or the library's method, collects the warnings around
that work, and each frame of the reply carries them.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from msgspec import Struct

log = logging.getLogger(__name__)

MAX_WARNINGS_PER_CODE = 16

WarningCode = Literal[
    "ignored_field",
    "lowered_value",
    "repaired_text",
    "omitted_content",
    "truncated_input",
    "unenforced_constraint",
    "repaired_tool_call",
    "invalid_tool_call",
    "too_many_warnings",
]


class RequestWarning(Struct, frozen=True):
    """`param` names the request's field, if the warning is about one."""

    code: WarningCode
    param: str | None
    message: str


_TOO_MANY = RequestWarning(
    "too_many_warnings", None, f"Only the first {MAX_WARNINGS_PER_CODE} warnings with each code are listed"
)
_collected: ContextVar[list[RequestWarning]] = ContextVar("collected")
_names: ContextVar[Mapping[str, str]] = ContextVar("names")


def warn(code: WarningCode, param: str | None, message: str) -> None:
    """Where no reply can carry the warning, it is logged without its message, which may quote the request."""
    if param and (name := _names.get({}).get(param)):
        param, message = name, message.replace(param, name, message.startswith(param))
    if (warnings := _collected.get(None)) is None:
        log.warning("%s in %s", code, param)
    else:
        add_warning(warnings, RequestWarning(code, param, message))


def add_warning(warnings: list[RequestWarning], warning: RequestWarning) -> None:
    """Skips a repeated warning, and bounds the list."""
    if warning not in warnings and sum(one.code == warning.code for one in warnings) >= MAX_WARNINGS_PER_CODE:
        warning = _TOO_MANY
    if warning not in warnings:
        warnings.append(warning)


@contextmanager
def collect_warnings(warnings: list[RequestWarning] | None = None) -> Iterator[list[RequestWarning]]:
    """Adds the warnings of this thread to the list. They do not reach an enclosing collection."""
    warnings = [] if warnings is None else warnings
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


@contextmanager
def rename_warning_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Replaces a warning's `param`, also where its message begins with it."""
    token = _names.set(names)
    try:
        yield
    finally:
        _names.reset(token)


def collected_warnings() -> list[RequestWarning]:
    return list(_collected.get(()))
