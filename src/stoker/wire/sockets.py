"""ZeroMQ helpers. The frontend binds the handshake, input and output sockets, and the engine connects."""

import os
import resource
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import zmq

_SPARE_DESCRIPTORS = 24  # A context and one engine's sockets take about 20.


def has_spare_descriptors() -> bool:
    """ZeroMQ aborts the whole process if it lacks a descriptor to start a context, or to accept on a socket file."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return limit == resource.RLIM_INFINITY or psutil.Process().num_fds() + _SPARE_DESCRIPTORS <= limit
    except (OSError, psutil.Error):  # Counting them takes one too.
        return False


def open_socket(context: zmq.Context[Any], kind: int, linger_ms: int) -> zmq.Socket[bytes]:
    opened: zmq.Socket[bytes] = context.socket(kind)
    opened.linger = linger_ms
    # At its high-water mark, a ROUTER would silently drop messages and a PUSH would stall the engine.
    opened.sndhwm = opened.rcvhwm = 0
    return opened


def readable(sources: list[Any], wait_ms: int | None = None) -> list[Any]:
    """Waits until some of these sockets or file descriptors can be read, and returns those."""
    events = zmq.zmq_poll([(source, zmq.POLLIN) for source in sources], -1 if wait_ms is None else wait_ms)
    return [source for source, _ in events]


def bind(unbound: zmq.Socket[bytes], address: str, cleanup: ExitStack) -> None:
    unbound.ipv6 = address.startswith("tcp://[")
    unbound.bind(address)
    if address.startswith("ipc://"):
        cleanup.callback(_remove, Path(address.removeprefix("ipc://")))


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def resolve(address: str, suffix_length: int) -> str:
    """Returns the address to bind, or raises ValueError. A socket file's path must leave room for a suffix.

    ZeroMQ itself binds no host names, wraps ports that are too large, and takes over a socket file that is in use.
    """
    scheme, _, place = address.partition("://")
    if scheme == "ipc" and place:
        path = Path(place).absolute()
        if len(os.fsencode(path)) + suffix_length > zmq.IPC_PATH_MAX_LEN:
            raise ValueError("the path is too long for a socket")
        if path.exists():
            with socket.socket(socket.AF_UNIX) as probe:
                if not path.is_socket() or probe.connect_ex(str(path)) == 0:
                    raise ValueError("the path is in use")
        return f"ipc://{path}"
    host, _, port = place.rpartition(":")
    if scheme != "tcp" or not host or not (port == "*" or (port.isdecimal() and int(port) < 1 << 16)):
        raise ValueError("write it like tcp://127.0.0.1:30500 or ipc:///run/stoker/engines")
    found = socket.getaddrinfo("0.0.0.0" if host == "*" else host.strip("[]"), None, type=socket.SOCK_STREAM)
    preferred = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return tcp_address(host_of(preferred[4]), port)


def host_of(address: tuple[Any, ...]) -> str:
    host = str(address[0])
    return host.removeprefix("::ffff:") if "." in host else host


def tcp_address(host: str, port: str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
