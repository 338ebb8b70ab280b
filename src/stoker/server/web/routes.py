"""Serves the page's static files. They contain no server data, so they need no API key."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from xxhash import xxh3_64_hexdigest

_FOLDER = files("stoker.server.web") / "page"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Trusted Types without a policy make the browser refuse every way to parse a string as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": _POLICY,
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}

_ASSETS = [file.name for file in _FOLDER.iterdir() if file.name.endswith((".css", ".js", ".svg"))]
NAMES_BY_PATH = {"/": "index.html"} | {f"/web/{name}": name for name in _ASSETS}


@cache
def _read(name: str) -> bytes:
    return (_FOLDER / name).read_bytes()


async def _serve(request: Request) -> Response:
    path = f"/web/{request.path_params['name']}" if request.path_params else "/"
    if (name := NAMES_BY_PATH.get(path)) is None:
        raise HTTPException(404)
    headers = _HEADERS | {"etag": f'"{xxh3_64_hexdigest(_read(name))}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(None, 304, headers)
    return Response(_read(name), 200, headers, _TYPES[PurePath(name).suffix])


ROUTES = [Route("/", _serve), Route("/web/{name}", _serve)]
