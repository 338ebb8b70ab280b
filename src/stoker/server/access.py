"""Checks the API key, Host and Origin. It is plain ASGI, so disconnects and streams pass through unchanged."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api.replies import WARNINGS_HEADER
from stoker.errors import RequestError
from stoker.server.keys import NO_KEY, Key
from stoker.server.web.routes import NAMES_BY_PATH

_PUBLIC_PATHS = ("/health", *NAMES_BY_PATH)
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<name>[^:]+))(?::\d*)?")


class Access(NamedTuple):
    """Who may use the server. In a host or an origin, `*` matches any text."""

    api_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()
    named_keys: Sequence[Key] = ()

    @property
    def keys(self) -> list[Key]:
        if not self.api_key:
            return list(self.named_keys)
        # `--api-key` keeps the cache that it had before there were named keys, unless one of them would then share it.
        share_cache = not any(key.share_cache for key in self.named_keys)
        return [replace(NO_KEY, secret=self.api_key, share_cache=share_cache), *self.named_keys]


def with_access_checks(app: ASGIApp, access: Access, respond: Callable[[RequestError, str], Response]) -> ASGIApp:
    """Puts the request's `Key` in `scope["key"]`. `respond` makes the response for an error and the request's path."""

    def guarded(inner: ASGIApp, check: Callable[[Scope], RequestError | None]) -> ASGIApp:
        async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
            if (error := check(scope)) is None:
                return await inner(scope, receive, send)
            scope["context"].error_code = error.code
            return await respond(error, scope["path"])(scope, receive, send)

        return middleware

    hosts = _pattern(["localhost", "*.localhost", *access.hosts])
    origins = _pattern(access.origins)
    app = guarded(app, partial(_authenticate, access.keys))
    if access.origins:  # CORS wraps the key check, because a preflight has no key and a browser must read the 401.
        exposed = ["retry-after", "x-stoker-warm", WARNINGS_HEADER, "idempotent-replayed"]
        app = CORSMiddleware(
            app, allow_origin_regex=origins.pattern, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return guarded(app, partial(_host_or_origin_error, hosts, origins))


def _authenticate(keys: Sequence[Key], scope: Scope) -> RequestError | None:
    if not keys or scope["path"] in _PUBLIC_PATHS:
        scope["key"] = NO_KEY
        return None
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    for given in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        for key in keys:
            if hmac.compare_digest(given.encode("latin-1"), key.secret.encode()):
                scope["key"] = key
                scope["context"].key = key.name or None
                return None
    return RequestError(
        "The API key is missing or wrong; send one as a Bearer token or in x-api-key", code="invalid_api_key"
    )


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
