"""Decides from the `OTEL_*` variables whether to trace. OpenTelemetry is imported only if an endpoint is set."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from stoker.errors import StokerError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

Middleware = Callable[["ASGIApp"], "ASGIApp"]
_OR_DISABLE = "or set OTEL_SDK_DISABLED=true"


@contextmanager
def tracing_from_environment() -> Iterator[Middleware]:
    """Yields a function that adds tracing to an app, if the variables ask for it. Raises if they cannot be met."""
    variable, endpoint = _exporter_setting("ENDPOINT")
    exporters = _read("OTEL_TRACES_EXPORTER").lower() or "otlp"
    if not endpoint or exporters == "none" or _read("OTEL_SDK_DISABLED").lower() == "true":
        yield lambda app: app
        return
    if not re.fullmatch(r"https?://[^\s/]+\S*", endpoint, re.IGNORECASE):  # It is not shown: it may hold a password.
        raise StokerError(f"{variable} must be a URL that starts with http:// or https://")
    if exporters != "otlp":
        raise StokerError(f"OTEL_TRACES_EXPORTER is {exporters!r}; choose from otlp, none")
    protocol_variable, protocol = _exporter_setting("PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        advice = f"use that with the collector's HTTP port, usually 4318, {_OR_DISABLE}"
        raise StokerError(f"{protocol_variable} is {protocol!r}, but Stoker sends only http/protobuf; {advice}")
    try:
        from stoker.server.tracing import Tracing

        tracing = Tracing()
    except ModuleNotFoundError:
        advice = f"install it with pip install 'stoker[otel]', {_OR_DISABLE}"
        raise StokerError(f"{variable} is set, but traces need the otel extra; {advice}") from None
    except ValueError as error:
        raise StokerError(f"an OTEL_* variable is not valid: {error}") from None
    with closing(tracing):
        yield tracing.wrap


def _exporter_setting(name: str) -> tuple[str, str]:
    """Returns the variable and its value. The one for traces overrides the one for all signals."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{name}"
    variable = specific if _read(specific) else f"OTEL_EXPORTER_OTLP_{name}"
    return variable, _read(variable)


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()
