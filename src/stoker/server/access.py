"""Checks the API key, Host and Origin. It is plain ASGI, so disconnects and streams pass through unchanged."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.errors import RequestError
from stoker.server.web.routes import NAMES_BY_PATH

_PUBLIC_PATHS = ("/health", *NAMES_BY_PATH)
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<name>[^:]+))(?::\d*)?")

# The string is the request's path.
Check = Callable[[Headers, str], RequestError | None]
ErrorResponder = Callable[[RequestError, str], Response]


class Access(NamedTuple):
    """Who may use the server. In a host or an origin, `*` matches any text."""

    api_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()


def with_access_checks(app: ASGIApp, access: Access, respond: ErrorResponder) -> ASGIApp:
    """CORS wraps the key check, because a preflight has no key and a browser must be able to read a 401."""
    hosts = _pattern(["localhost", "*.localhost", *access.hosts])
    origins = _pattern(access.origins)
    if access.api_key:
        app = _CheckMiddleware(app, _key_check(access.api_key.encode()), respond)
    if access.origins:
        exposed = ["retry-after", "x-stoker-warm"]
        app = CORSMiddleware(
            app, allow_origin_regex=origins.pattern, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return _CheckMiddleware(app, _host_and_origin_check(hosts, origins), respond)


class _CheckMiddleware:
    def __init__(self, app: ASGIApp, check: Check, respond: ErrorResponder) -> None:
        self._app = app
        self._check = check
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if error := self._check(Headers(scope=scope), scope["path"]):
            scope["context"].error_code = error.code
            app = self._respond(error, scope["path"])
        await app(scope, receive, send)


def _key_check(key: bytes) -> Check:
    def check(headers: Headers, path: str) -> RequestError | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if path in _PUBLIC_PATHS or any(hmac.compare_digest(one.encode("latin-1"), key) for one in given):
            return None
        return RequestError("Send this server's API key as a Bearer token or in x-api-key", code="invalid_api_key")

    return check


def _host_and_origin_check(hosts: re.Pattern[str], origins: re.Pattern[str]) -> Check:
    def check(headers: Headers, _path: str) -> RequestError | None:
        host = headers.get("host")
        origin = headers.get("origin")
        if host is not None and not _is_allowed_host(host, hosts):
            return RequestError("This Host is not allowed; see --allow-host", code="forbidden")
        if origin not in (None, f"http://{host}", f"https://{host}") and not origins.fullmatch(origin or ""):
            return RequestError("This Origin is not allowed; see --allow-origin", code="forbidden")
        return None

    return check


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
