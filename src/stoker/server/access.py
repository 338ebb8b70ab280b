"""Who may use a server. Plain ASGI, which hides no disconnect and adds nothing to a stream."""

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

_OPEN_PATHS = ("/health", *NAMES_BY_PATH)
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<name>[^:]+))(?::\d*)?")

Check = Callable[[Headers, str], RequestError | None]  # from the headers and the path
Refusal = Callable[[RequestError, str], Response]  # in the shape that the path's clients read


class Access(NamedTuple):
    """In a host or an origin, `*` stands for any text."""

    api_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()


def guarded(app: ASGIApp, access: Access, refusal: Refusal) -> ASGIApp:
    """A browser sends no key with a preflight, and must be able to read the refusal of a wrong one."""
    hosts, origins = _pattern(["localhost", "*.localhost", *access.hosts]), _pattern(access.origins)
    if access.api_key:
        app = _Gate(app, _key_check(access.api_key.encode()), refusal)
    if access.origins:
        exposed = ["retry-after", "x-stoker-warm"]
        app = CORSMiddleware(
            app, allow_origin_regex=origins.pattern, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return _Gate(app, _site_check(hosts, origins), refusal)


class _Gate:
    def __init__(self, app: ASGIApp, check: Check, refusal: Refusal) -> None:
        self._app = app
        self._check = check
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check(Headers(scope=scope), scope["path"])
        if error:
            scope["visit"].error_code = error.code
        await (self._refusal(error, scope["path"]) if error else self._app)(scope, receive, send)


def _key_check(key: bytes) -> Check:
    def check(headers: Headers, path: str) -> RequestError | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if path in _OPEN_PATHS or any(hmac.compare_digest(one.encode("latin-1"), key) for one in offered):
            return None
        return RequestError("Send this server's API key as a Bearer token or in x-api-key", code="invalid_api_key")

    return check


def _site_check(hosts: re.Pattern[str], origins: re.Pattern[str]) -> Check:
    def check(headers: Headers, _path: str) -> RequestError | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not _is_ours(host, hosts):
            return RequestError("This Host is not allowed; see --allow-host", code="forbidden")
        if origin not in (None, f"http://{host}", f"https://{host}") and not origins.fullmatch(origin or ""):
            return RequestError("This Origin is not allowed; see --allow-origin", code="forbidden")
        return None

    return check


def _is_ours(host: str, names: re.Pattern[str]) -> bool:
    """An address always is: a foreign page can point only a name of its own at this machine."""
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
