"""A uvicorn server that loads the models once it is listening, and does not poll while idle."""

import asyncio
import logging
import socket
import ssl
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from stoker.models.hub.suggestions import advice
from stoker.server.batches.service import BatchService
from stoker.server.connections import IDLE_TIMEOUT, Acceptor
from stoker.server.downloads import DownloadService
from stoker.server.models.catalog import Catalog
from stoker.system import EVENT_LOOP

log = logging.getLogger(__name__)

_DRAIN_TIMEOUT = 30
_LAST_WRITE_TIMEOUT = 3


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        catalog: Catalog,
        batches: BatchService,
        downloads: DownloadService,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._catalog = catalog
        self._batches = batches
        self._downloads = downloads
        self._listener = listener
        self._tls = tls
        self._exit = asyncio.Event()
        self._skip_drain = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        config = uvicorn.Config(
            app,
            loop=EVENT_LOOP,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_LAST_WRITE_TIMEOUT,
            timeout_keep_alive=IDLE_TIMEOUT,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn gets no socket, because it would accept any number of connections.
        self._acceptor = Acceptor(self._listener, self.config, self.server_state, self._tls)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown([self._listener])

    async def main_loop(self) -> None:
        """Replaces uvicorn's loop, which wakes ten times a second."""
        self._loop = asyncio.get_running_loop()
        if self.should_exit:
            return
        try:
            await asyncio.to_thread(self._load)
        except Exception:
            if not self.should_exit:
                raise
        self._batches.start()
        await self._exit.wait()
        await self._batches.stop()
        await self._drain()

    async def _drain(self) -> None:
        """Waits for in-flight requests. The socket stays open, so that a load balancer can still read /health."""
        if in_flight := set(self.server_state.tasks):
            log.info("Waiting up to %d s for replies in flight; another signal ends them now", _DRAIN_TIMEOUT)
            waits = [asyncio.create_task(asyncio.wait(in_flight)), asyncio.create_task(self._skip_drain.wait())]
            await asyncio.wait(waits, timeout=_DRAIN_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        self._catalog.loader.interrupt()  # Remaining requests end with an error, not a broken connection.

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self.force_exit = False  # Otherwise uvicorn would not wait for the streams' last events.
        if self._loop:
            self._loop.call_soon_threadsafe(self._on_signal)

    def _on_signal(self) -> None:
        self._downloads.stop()
        if not self._catalog.ready or self._exit.is_set():
            self._skip_drain.set()
            self._catalog.loader.interrupt()
        self._catalog.draining = True
        self._exit.set()

    def _load(self) -> None:
        self._catalog.open()
        host, port = self._listener.getsockname()[:2]
        scheme = "https" if self._tls else "http"
        url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        for model in (models := self._catalog.models):
            how = f"with a context of {model.context} tokens" if model.pipeline else "from its first use"
            if model.pipeline and model.pipeline.speech:
                how = "for speech to text"
            log.info("Serving %s at %s/v1 %s", model.name, url, how)
        if not models:
            log.info("Serving no model yet at %s/v1", url)
        # An operator who has named an embedding model wants no chat model.
        if all(one.spec.origin == "disk" and "generate" not in one.engine_info.features for one in models):
            log.info("%s", advice(url, self._catalog.loader.memory_limit, self._downloads.allowed))
