"""Uvicorn, made to load our models once it listens, and to sleep while idle."""

import asyncio
import logging
from types import FrameType

import uvicorn

from stoker.server.access import Access
from stoker.server.app import create_app
from stoker.server.models.catalog import Catalog

log = logging.getLogger(__name__)

_GRACE_SECONDS = 30
_LAST_WRITE_SECONDS = 3


class HttpServer(uvicorn.Server):
    def __init__(self, catalog: Catalog, access: Access) -> None:
        self._catalog = catalog
        self._exit, self._hurry = asyncio.Event(), asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        config = uvicorn.Config(
            create_app(self._catalog, access),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_LAST_WRITE_SECONDS,
            timeout_keep_alive=75,  # longer than clients keep idle connections, so that they never pick a closing one
        )
        super().__init__(config)

    async def main_loop(self) -> None:
        """Uvicorn's own loop wakes ten times a second."""
        self._loop = asyncio.get_running_loop()
        if self.should_exit:
            return
        try:
            await asyncio.to_thread(self._load)
        except Exception:
            if not self.should_exit:
                raise
        await self._exit.wait()
        await self._drain()

    async def _drain(self) -> None:
        """Still listening, so that a load balancer reads /health rather than a refused connection."""
        if in_flight := set(self.server_state.tasks):
            log.info("Waiting up to %d s for replies in flight; another signal ends them now", _GRACE_SECONDS)
            waits = [asyncio.create_task(asyncio.wait(in_flight)), asyncio.create_task(self._hurry.wait())]
            await asyncio.wait(waits, timeout=_GRACE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        self._catalog.loader.interrupt()  # what is left ends with an error, not with a broken connection

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self.force_exit = False  # uvicorn would not wait for the last events
        if self._loop:
            self._loop.call_soon_threadsafe(self._on_signal)

    def _on_signal(self) -> None:
        if not self._catalog.ready or self._exit.is_set():
            self._hurry.set()
            self._catalog.loader.interrupt()
        self._catalog.draining = True
        self._exit.set()

    def _load(self) -> None:
        self._catalog.open()
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        for slot in self._catalog.slots:
            how = f"with a context of {slot.context} tokens" if slot.pipeline else "from its first use"
            log.info("Serving %s at %s/v1 %s", slot.name, url, how)
