"""Runs the server process. With a single model, its engine starts first, so the slow imports overlap with loading."""

import ipaddress
import logging
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker import system
from stoker.engine_client.supervisor import Supervisor
from stoker.errors import StokerError
from stoker.hardware import available_memory
from stoker.home import check_home
from stoker.images.allowlist import EMPTY_ALLOWLIST, MediaAllowlist
from stoker.models.hub.installed import stored_size
from stoker.server.models.preflight import check_settings
from stoker.server.models.specs import ModelSpec, ServeArgs, resolve_specs
from stoker.server.otel import tracing_from_environment

if TYPE_CHECKING:
    from ssl import SSLContext

log = logging.getLogger(__name__)

_DEFAULT_MAX_QUEUE = 256
_STALLED_CLIENT_TIMEOUT_MS = 120_000


def serve(
    args: ServeArgs,
    host: str,
    port: int,
    *,
    memory: int | None = None,
    fim_deadline_ms: int = 0,
    api_key: str | None = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    allowlist: MediaAllowlist = EMPTY_ALLOWLIST,
    tls: "SSLContext | None" = None,
    allow_downloads: bool = False,
) -> None:
    """Runs until a signal arrives. Raises if a model is missing or damaged, or cannot be loaded at the start."""
    system.limit_malloc_arenas(4)  # Each request has a thread.
    if args.options.max_queue is None:
        args = args._replace(options=replace(args.options, max_queue=_DEFAULT_MAX_QUEUE))
    check_home()
    with ExitStack() as cleanup:
        with_tracing = cleanup.enter_context(tracing_from_environment())
        listener = _bind(host, port, cleanup)
        if not (api_key or args.config.keys):
            _warn_of_open_access(host, listener, allowed_origins, allow_downloads)
        args = args._replace(allowlist=allowlist, fim_deadline=fim_deadline_ms / 1000 or None)
        specs = resolve_specs(args)
        check_settings(specs, memory)
        engine = None
        early = cleanup.enter_context(ExitStack())  # It closes the engine until the catalog owns it.
        if len(specs) == 1 and not memory and _fits_easily(specs[0]):
            engine = Supervisor(specs[0].model, specs[0].options)
            early.callback(engine.close)

        from stoker.server.access import Access
        from stoker.server.app import create_app, freeze_imports
        from stoker.server.http import HttpServer
        from stoker.server.models.catalog import Catalog
        from stoker.tasks.turns.store import check_store, open_store

        freeze_imports()
        check_store()
        if keys := args.config.keys:
            log.info("Named API keys: %s", ", ".join(key.name + " (admin)" * key.admin for key in keys))
            if not api_key and open_store().recent(1):
                log.warning("Some sessions belong to no named key; only --api-key can reach them over HTTP")
        catalog = Catalog(specs, engine=engine, memory=memory, args=args)
        early.pop_all()
        cleanup.callback(catalog.loader.close)
        access = Access(api_key, [host, *allowed_hosts], allowed_origins, args.config.keys)
        app = create_app(catalog, access, allow_downloads=allow_downloads)
        HttpServer(with_tracing(app), catalog, app.batches, app.downloads, listener, tls).run()


def _warn_of_open_access(host: str, listener: socket.socket, origins: Sequence[str], allow_downloads: bool) -> None:
    risks = "use it, read sessions, and pull and delete models" if allow_downloads else "use it and read sessions"
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Listening on %s without --api-key: anyone who can connect can %s", host, risks)
    if allow_downloads and not {"*", "http://*", "https://*", "null"}.isdisjoint(origins):
        log.warning("With this --allow-origin and without --api-key, any web page can %s", risks)


def _fits_easily(spec: ModelSpec) -> bool:
    """Returns True if the engine can start without a memory estimate, and size its own KV cache."""
    options = spec.options
    if not spec.at_start or options.engines > 1:
        return False
    return 2 * stored_size(spec.model.path) + (options.kv_memory or 0) < available_memory()


def _bind(host: str, port: int, cleanup: ExitStack) -> socket.socket:
    """Runs early, so that a port in use is reported before a long download."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda info: info[0] != socket.AF_INET)
        listener = cleanup.enter_context(socket.socket(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, system.REUSE_ADDRESS)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # The kernel drops a client that stops reading, freeing its reply.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_TIMEOUT_MS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise StokerError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
    return listener
