"""Parses `keep_alive`, the time for which an idle model stays loaded, in Ollama's syntax."""

import math
import re
from typing import Any

from stoker.errors import RequestError

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[-+]?(?:(?P<bare>{_NUMBER})|(?:{_TERM.pattern})+)")
_MAX_LENGTH = 64
_CENTURY = 100 * 365 * 24 * 3600


def parse_keep_alive(value: Any) -> float | None:
    """Returns seconds, given a number or a duration such as "1h30m". A negative value gives inf."""
    if value is None:
        return None
    seconds = _from_text(value.strip()) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:  # NaN
        message = 'keep_alive must be a number of seconds or a duration such as "90s", "10m" or "1h30m"'
        raise RequestError(message, param="keep_alive")
    return float(seconds) if 0 <= seconds < _CENTURY else math.inf


def _from_text(text: str) -> float | None:
    match = len(text) <= _MAX_LENGTH and _DURATION.fullmatch(text)
    if not match:
        return None
    seconds = float(match["bare"] or sum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(text)))
    return -seconds if text.startswith("-") else seconds
