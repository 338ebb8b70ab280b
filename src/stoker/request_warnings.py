"""Warnings, which say where a request was not served as written.

Any code that prepares a request may call `warn`. The endpoint, or the library's method, collects the warnings around
that work, and each frame of the reply carries them.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from msgspec import Struct

log = logging.getLogger(__name__)

MAX_WARNINGS_PER_CODE = 16
_MAX_LOGGED = 256
_METADATA_KEYS = ("id", "cache_control", "parsed", "eager_input_streaming")  # These hold nothing for a model.
_FIELD_NAME = re.compile(r"[\w.-]+")

WarningCode = Literal[
    "ignored_field",
    "lowered_value",
    "repaired_text",
    "omitted_content",
    "truncated_input",
    "unenforced_constraint",
    "repaired_tool_call",
    "ambiguous_tool_call",
    "invalid_tool_call",
    "unreliable_transcript",
    "model_changed",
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
_field_names: ContextVar[Mapping[str, str]] = ContextVar("field_names")
_logged: set[tuple[str, str]] = set()


def warn(code: WarningCode, param: str | None, message: str) -> None:
    """Where no reply can carry the warning, it is logged."""
    if param and (name := _field_names.get({}).get(param)):
        message = name + message.removeprefix(param) if message.startswith(param) else message
        param = name
    warning = RequestWarning(code, param, message)
    if (warnings := _collected.get(None)) is None:
        log_once(warning)
    else:
        add_warning(warnings, warning)


def warn_ignored(name: str, reason: str = "Stoker does not read it here") -> None:
    warn("ignored_field", name, f"{name} was ignored, because {reason}")


def warn_unread_keys(given: Mapping[str, Any], read: Collection[str], param: str) -> None:
    """Warns of the keys of a message or a tool whose values never reach the model."""
    for key, value in given.items():
        if value and key not in read and key not in _METADATA_KEYS:
            message = f"{param} has the key {key[:64]!r}, which was left out because Stoker does not read it"
            warn("omitted_content", param, message)


def add_warning(warnings: list[RequestWarning], warning: RequestWarning) -> None:
    """Skips a repeated warning, and bounds the list."""
    if warning not in warnings and sum(one.code == warning.code for one in warnings) >= MAX_WARNINGS_PER_CODE:
        warning = _TOO_MANY
    if warning not in warnings:
        warnings.append(warning)


def log_once(warning: RequestWarning) -> None:
    """Logs the code and field the first time that they occur. The message may quote the request, so it is left out."""
    field = (warning.param or "-").partition("[")[0]
    # A key that does not look like a name may be prompt text from a wrongly quoted body.
    entry = warning.code, field if _FIELD_NAME.fullmatch(field) else "?"
    if entry not in _logged and len(_logged) < _MAX_LOGGED:
        _logged.add(entry)
        log.warning("A request was served with the warning %s for the field %s", *entry)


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
    token = _field_names.set({**_field_names.get({}), **names})
    try:
        yield
    finally:
        _field_names.reset(token)


def collected_warnings() -> list[RequestWarning]:
    return list(_collected.get(()))
