"""Starting and ending a server. A lone model's engine starts first, so the slow imports run while it loads."""

import ipaddress
import logging
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import StokerError
from stoker.hardware import available_memory
from stoker.images.allowlist import EMPTY_ALLOWLIST, MediaAllowlist
from stoker.models.hub.installed import stored_size
from stoker.server.models.specs import ModelSpec, ServeArgs, resolve_specs

log = logging.getLogger(__name__)

_DEFAULT_MAX_QUEUE = 256
_STALLED_READER_MS = 120_000


def serve(
    choice: ServeArgs,
    host: str,
    port: int,
    *,
    memory: int | None = None,
    fim_deadline_ms: int = 0,
    api_key: str | None = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    allowlist: MediaAllowlist = EMPTY_ALLOWLIST,
) -> None:
    """Run until a signal arrives. Raises if a model is missing or damaged, or cannot be loaded at the start."""
    if choice.options.max_queue is None:
        choice = choice._replace(options=replace(choice.options, max_queue=_DEFAULT_MAX_QUEUE))
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_bind(host, port))
        if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Listening on %s without --api-key: whoever reaches it can use it and read its sessions", host)
        entries, engine = resolve_specs(choice), None
        early = cleanup.enter_context(ExitStack())
        if len(entries) == 1 and not memory and _plainly_fits(entries[0]):
            engine = Supervisor(entries[0].model, entries[0].options)
            early.callback(engine.close)

        from stoker.server.access import Access
        from stoker.server.http import HttpServer
        from stoker.server.models.catalog import Catalog

        catalog = Catalog(
            entries,
            engine=engine,
            memory=memory,
            fim_deadline_seconds=fim_deadline_ms / 1000 or None,
            allowlist=allowlist,
        )
        early.pop_all()
        cleanup.callback(catalog.loader.close)
        HttpServer(catalog, Access(api_key, [host, *allowed_hosts], allowed_origins)).run([listener])


def _plainly_fits(entry: ModelSpec) -> bool:
    """Then its engine need not wait for an estimate, and can choose its own KV memory."""
    options = entry.options
    if not entry.at_start or options.engines > 1:
        return False
    return 2 * stored_size(entry.model.path) + (options.kv_memory or 0) < available_memory()


def _bind(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is reported before a long download."""
    listener = None
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # the kernel drops a reader that has stopped, which frees its reply
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_READER_MS)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise StokerError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
    return listener
