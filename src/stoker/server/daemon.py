"""Starting and ending a server. The engines start first, so the slow imports run while they load."""

import ipaddress
import logging
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from stoker.errors import ModelError, StokerError
from stoker.generation.supervisor import Supervisor
from stoker.models.locate import locate
from stoker.options import EngineOptions

log = logging.getLogger(__name__)

_DEFAULT_MAX_QUEUE = 256
_STALLED_READER_MS = 120_000


def serve(
    models: Sequence[str],
    host: str,
    port: int,
    options: EngineOptions,
    template_file: Path | None,
    fim_model: str | None = None,
    fim_deadline_ms: int = 0,
    *,
    api_key: str | None = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
) -> None:
    """Run until a signal arrives. Raises ModelError if a model cannot be loaded."""
    if options.max_queue is None:
        options = replace(options, max_queue=_DEFAULT_MAX_QUEUE)
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_bind(host, port))
        if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Listening on %s without --api-key: whoever reaches it can use it and read its sessions", host)
        located = [locate(model) for model in models]
        main = [model.name for model in located]
        fim = locate(fim_model) if fim_model else None
        if fim and fim not in located:
            located.append(fim)
        names = [model.name for model in located]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ModelError(f"two models are named {repeated[0]}")
        engines = []
        for model in located:
            # A draft model was chosen for the main models' vocabulary.
            own = replace(options, speculate="auto") if options.draft_model and model.name not in main else options
            engines.append(engine := Supervisor(model, own))
            cleanup.callback(engine.close)

        from stoker.server.access import Access
        from stoker.server.catalog import Roles
        from stoker.server.http import HttpServer

        roles = Roles(main, fim.name if fim else None, fim_deadline_ms / 1000 or None)
        access = Access(api_key, [host, *allowed_hosts], allowed_origins)
        HttpServer(engines, roles, template_file, access).run([listener])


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
