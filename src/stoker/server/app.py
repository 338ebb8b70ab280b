"""The ASGI application."""

import asyncio
import gc
from dataclasses import dataclass

from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api.dialect import Dialect
from stoker.api.dialects import DIALECTS, OPENAI
from stoker.api.openai import batches
from stoker.errors import RequestError
from stoker.generation.pipeline import Pipeline
from stoker.server.access import Access, with_access_checks
from stoker.server.batches.service import BatchService
from stoker.server.downloads import DownloadService
from stoker.server.endpoints import Endpoint, KeyState
from stoker.server.keys import NO_KEY
from stoker.server.models.catalog import Catalog
from stoker.server.models.specs import ModelSpec
from stoker.server.statuses import error_response
from stoker.server.telemetry import Metrics, with_access_log
from stoker.server.web import routes as web
from stoker.tasks.turns.store import check_store


@dataclass
class App:
    """Serves the routes. Any use of /v1/batches also has the key's batches run, whichever server stored them."""

    routes: ASGIApp
    batches: BatchService
    downloads: DownloadService

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.routes(scope, receive, send)
        if "key" in scope and scope["path"].startswith(batches.PATH):
            self.batches.wake(scope["key"])


def freeze_imports() -> None:
    """Exempts all current objects from garbage collection. Call it before serving, while they are mostly modules.

    A full collection stalls every stream, and would spend most of its time on those modules.
    """
    gc.collect()  # Frozen garbage would never be freed.
    gc.freeze()


def app_for_pipeline(pipeline: Pipeline, access: Access | None = None) -> ASGIApp:
    """Returns an app for another HTTP server to run. The caller owns the pipeline and must close it."""
    check_store()
    catalog = Catalog([ModelSpec(pipeline.engine.model, external=True)])
    catalog.models[0].set_loaded(pipeline)
    catalog.ready = True
    return create_app(catalog, access or Access())


def create_app(catalog: Catalog, access: Access, *, allow_downloads: bool = False) -> App:
    metrics = Metrics(catalog)
    downloads = DownloadService(catalog, allow_downloads)

    async def health(_request: Request) -> Response:
        status = catalog.status
        return JSONResponse({"status": status}, 200 if status == "ok" else 503)

    async def scrape(request: Request) -> Response:
        request.scope["key"].require_admin("Reading the metrics")
        text = await asyncio.to_thread(generate_latest, metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    key_states = {key: KeyState(key) for key in access.keys or [NO_KEY]}
    routes = [
        Route(route.path, Endpoint(catalog, downloads, key_states, dialect, route), methods=[route.method])
        for dialect in DIALECTS
        for route in dialect.routes
    ]
    routes = [Route("/health", health), Route("/metrics", scrape), *routes, *web.ROUTES]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _on_unknown_route, RequestError: _on_refusal})
    checked_app = with_access_checks(app, access, lambda error, path: error_response(_nearest_dialect(path), error))
    logged_app = with_access_log(checked_app, metrics)
    return App(logged_app, BatchService(logged_app, catalog, list(key_states)), downloads)


async def _on_unknown_route(request: Request, failure: Exception) -> Response:
    assert isinstance(failure, HTTPException)
    path = request.url.path
    dialect = _nearest_dialect(path)
    reasons = [reason for prefix, reason in dialect.absent.items() if path.startswith(prefix)]
    error = RequestError("; ".join([f"{failure.detail}: {request.method} {path}", *reasons]), code="unknown_route")
    request.scope["context"].error_code = error.code
    body = dialect.error_body(error, failure.status_code)
    return Response(body, failure.status_code, failure.headers, "application/json")


async def _on_refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestError)
    request.scope["context"].error_code = error.code
    return error_response(OPENAI, error)


def _nearest_dialect(path: str) -> Dialect:
    """Guesses the client's dialect: the first one whose routes share the longest prefix with `path`."""
    parts = path.split("/")
    for length in range(min(len(parts), 3), 1, -1):
        for dialect in DIALECTS:
            if any(route.path.split("/")[:length] == parts[:length] for route in dialect.routes):
                return dialect
    return OPENAI
