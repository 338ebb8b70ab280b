"""The ASGI application."""

import asyncio

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from stoker.api.dialect import Dialect, Query
from stoker.api.dialects import DIALECTS
from stoker.api.openai import routes as openai
from stoker.errors import RequestError
from stoker.generation.pipeline import Pipeline
from stoker.server.access import Access, guarded
from stoker.server.access_log import NoteVisits
from stoker.server.endpoints import Endpoint
from stoker.server.failures import error_response
from stoker.server.metrics import CONTENT_TYPE, Metrics
from stoker.server.models.catalog import Catalog
from stoker.server.web import routes as web


def app_for_pipeline(pipeline: Pipeline, access: Access | None = None) -> ASGIApp:
    """For another HTTP server to run. The caller keeps the model, and closes it."""
    return create_app(Catalog.around(pipeline), access or Access())


def create_app(catalog: Catalog, access: Access) -> ASGIApp:
    metrics = Metrics(catalog)

    async def health(_request: Request) -> Response:
        status = catalog.status
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    async def scrape(_request: Request) -> Response:
        return Response(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE)

    routes = [
        Route(
            route.path,
            Endpoint(catalog, dialect, route),
            methods=[route.method if isinstance(route, Query) else "POST"],
        )
        for dialect in DIALECTS
        for route in dialect.routes
    ]
    routes = [Route("/health", health), Route("/metrics", scrape), *routes, *web.ROUTES]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _on_unknown_route})
    return NoteVisits(guarded(app, access, lambda error, path: error_response(_nearest_dialect(path), error)), metrics)


async def _on_unknown_route(request: Request, failure: Exception) -> Response:
    assert isinstance(failure, HTTPException)
    error = RequestError(f"{failure.detail}: {request.method} {request.url.path}", code="unknown_route")
    request.scope["visit"].error_code = error.code
    body = _nearest_dialect(request.url.path).error_body(error, failure.status_code)
    return Response(body, failure.status_code, failure.headers, "application/json")


def _nearest_dialect(path: str) -> Dialect:
    """The first of those with a route that starts most like `path`, since its client is likely the one asking."""
    parts = path.split("/")
    for length in range(min(len(parts), 3), 1, -1):
        for dialect in DIALECTS:
            if any(route.path.split("/")[:length] == parts[:length] for route in dialect.routes):
                return dialect
    return openai.DIALECT
