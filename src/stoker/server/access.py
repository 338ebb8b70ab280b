"""Checks the API key, Host and Origin. It is plain ASGI, so disconnects and streams pass through unchanged."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.errors import RequestError
from stoker.server.web.routes import NAMES_BY_PATH

_PUBLIC_PATHS = ("/health", *NAMES_BY_PATH)
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<name>[^:]+))(?::\d*)?")


class Access(NamedTuple):
    """Who may use the server. In a host or an origin, `*` matches any text."""

    api_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()


def with_access_checks(app: ASGIApp, access: Access, respond: Callable[[RequestError, str], Response]) -> ASGIApp:
    """`respond` makes the response for an error and the request's path."""

    def guarded(inner: ASGIApp, check: Callable[[Scope], RequestError | None]) -> ASGIApp:
        async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
            if (error := check(scope)) is None:
                return await inner(scope, receive, send)
            scope["context"].error_code = error.code
            return await respond(error, scope["path"])(scope, receive, send)

        return middleware

    hosts = _pattern(["localhost", "*.localhost", *access.hosts])
    origins = _pattern(access.origins)
    if access.api_key:
        app = guarded(app, partial(_key_error, access.api_key.encode()))
    if access.origins:  # CORS wraps the key check, because a preflight has no key and a browser must read the 401.
        exposed = ["retry-after", "x-stoker-warm"]
        app = CORSMiddleware(
            app, allow_origin_regex=origins.pattern, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return guarded(app, partial(_host_or_origin_error, hosts, origins))


def _key_error(key: bytes, scope: Scope) -> RequestError | None:
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    if scope["path"] in _PUBLIC_PATHS or any(hmac.compare_digest(one.encode("latin-1"), key) for one in given):
        return None
    return RequestError("Send this server's API key as a Bearer token or in x-api-key", code="invalid_api_key")


def _host_or_origin_error(hosts: re.Pattern[str], origins: re.Pattern[str], scope: Scope) -> RequestError | None:
    headers = Headers(scope=scope)
    host = headers.get("host")
    origin = headers.get("origin")
    if host is not None and not _is_allowed_host(host, hosts):
        return RequestError("This Host is not allowed; see --allow-host", code="forbidden")
    if origin not in (None, f"http://{host}", f"https://{host}") and not origins.fullmatch(origin or ""):
        return RequestError("This Origin is not allowed; see --allow-origin", code="forbidden")
    return None


def _is_allowed_host(host: str, names: re.Pattern[str]) -> bool:
    """An IP address is always allowed, because DNS rebinding needs a host name."""
    if not (parts := _HOST.fullmatch(host)):
        return False
    name = parts["bracketed"] or parts["name"]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return bool(names.fullmatch(name) or names.fullmatch(host))
    return True


def _pattern(allowed: Sequence[str]) -> re.Pattern[str]:
    choices = "|".join(re.escape(one.rstrip("/")).replace(r"\*", ".*") for one in allowed)
    return re.compile(f"(?i:{choices or '(?!)'})")
