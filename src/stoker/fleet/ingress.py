"""The application's single frontend. It talks to its engines over the wire, not through Ray."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import ray
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.engine_client.supervisor import Supervisor
from stoker.fleet.ranks import RankAllocator, RankAssignment
from stoker.fleet.settings import Settings
from stoker.generation.pipeline import Pipeline
from stoker.logs import start_logging
from stoker.models.hub.locate import locate
from stoker.server.access import Access
from stoker.server.app import app_for_pipeline, freeze_imports


class Ingress:
    """Starts before any engine, because the replicas ask it where to connect."""

    def __init__(self, settings: Settings, _replicas: object) -> None:
        start_logging(logging.INFO)
        freeze_imports()
        host = cast(Any, ray.util).get_node_ip_address()
        listen = f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0"
        options = replace(settings.options, listen=listen)
        self._engines = Supervisor(locate(settings.model, options), options)
        self._ranks = RankAllocator()
        self._app = ThreadPoolExecutor(1, "stoker-load").submit(self._load, settings)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _WhenLoaded(self._app)

    async def assignment(self, replica: str) -> RankAssignment:
        loads = self._engines.loads
        rank = self._ranks.rank_of(replica, loads)
        return RankAssignment(self._engines.address, rank, loads.get(rank) if self._app.done() else None)

    async def check_health(self) -> None:
        if self._app.done():
            self._app.result()

    def __del__(self) -> None:
        if hasattr(self, "_engines"):
            self._engines.close()

    def _load(self, settings: Settings) -> ASGIApp:
        template = Path(settings.chat_template) if settings.chat_template else None
        pipeline = Pipeline(self._engines, template, defaults=settings.chat_defaults)
        key = settings.api_key and settings.api_key.strip()
        return app_for_pipeline(pipeline, Access(key, settings.allow_host, settings.allow_origin))


class _WhenLoaded:
    def __init__(self, app: Future[ASGIApp]) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp
        if scope["type"] != "http":
            app = Starlette()  # answers lifespan events, and closes a WebSocket
        elif self._app.done():
            app = self._app.result()
        else:
            app = JSONResponse({"status": "loading"}, 503, {"retry-after": "1"})
        await app(scope, receive, send)
