"""The frontend's end for any number of engines, which come and go.

Nothing on a shared output socket tells which engine has died, so each handshake's INIT names sockets of its own.
"""

import logging
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import zmq
from msgspec import msgpack

from stoker.errors import EngineError
from stoker.wire.frontend_link import Channel
from stoker.wire.handshake import Greeting, Registration
from stoker.wire.sockets import open_socket

log = logging.getLogger(__name__)

# ZeroMQ's own heartbeat finds an engine whose host has gone without closing its sockets.
_PING_MS = 5_000
_SILENCE_MS = 30_000
_MOST_SOCKETS = 16_384
_LONGEST_GREETING = 1 << 16


class Visit(Channel):
    """One engine's sockets, from its greeting until either of its connections drops."""

    def __init__(self, context: zmq.Context[Any], index: int, addresses: list[str], host: str | None) -> None:
        self.index = index
        self.host = host  # the engine's, unless it came through a socket file
        with ExitStack() as cleanup:
            super().__init__(*(cleanup.enter_context(open_socket(context, kind, 0)) for kind in (zmq.ROUTER, zmq.PULL)))
            if host:
                self._input.heartbeat_ivl, self._input.heartbeat_timeout = _PING_MS, _SILENCE_MS
            for one, address in zip((self._input, self._output), addresses, strict=True):
                hangups = one.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED)
                self._hangups.append(cleanup.enter_context(hangups))
                cleanup.callback(one.disable_monitor)  # an event that nobody takes would block all sockets
                _bind(one, address, cleanup)
            self.close = cleanup.pop_all().close

    def register(self, check: Callable[[], None]) -> Registration:
        """`check` is called now and then, and raises to give up. Raises ValueError for a malformed registration."""
        return self._read_registration(check)

    def hang_up(self) -> None:
        """For the sending thread: makes the receiving one see the engine as dead."""
        self._input.disable_monitor()


class Gate:
    """The handshake socket, at `tcp://HOST:PORT` or `ipc://PATH`. Raises EngineError if it cannot be bound."""

    def __init__(self, address: str) -> None:
        with ExitStack() as cleanup:
            self._context = zmq.Context()
            cleanup.callback(self._context.term)
            self._context.max_sockets = _MOST_SOCKETS
            self._socket = cleanup.enter_context(open_socket(self._context, zmq.ROUTER, 0))
            self._socket.router_handover = True  # an engine may be back before its old connection is seen to drop
            self._socket.maxmsgsize = _LONGEST_GREETING
            try:
                _bind(self._socket, _resolved(address), cleanup)
            except (OSError, ValueError, zmq.ZMQError) as error:
                reason = os.strerror(error.errno) if isinstance(error, zmq.ZMQError) and error.errno else error
                raise EngineError(f"cannot listen for engines at {address}: {reason}") from None
            self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
            self.close = cleanup.pop_all().close  # after every visit's

    def next_visit(self, interrupt_fd: int) -> Visit | None:
        """Sleep until an engine says HELLO, and answer it. None means that `interrupt_fd` became readable."""
        sources: list[tuple[Any, int]] = [(self._socket, zmq.POLLIN), (interrupt_fd, zmq.POLLIN)]
        while all(source is self._socket for source, _ in zmq.zmq_poll(sources)):
            identity, greeting, *_ = self._socket.recv_multipart(copy=False)
            try:
                if len(identity) != 2:
                    raise ValueError("its identity is not an index of two bytes")
                if msgpack.decode(greeting.bytes, type=Greeting).status == "HELLO":
                    return self._answer(identity.bytes, greeting)
            except (OSError, ValueError, RecursionError, zmq.ZMQError) as error:
                log.warning("Could not answer an engine's greeting: %s", error)
        return None

    def _answer(self, identity: bytes, greeting: zmq.Frame) -> Visit:
        if self.address.startswith("ipc://"):
            addresses, host = [f"{self.address}-{secrets.token_hex(4)}" for _ in range(2)], None
        else:
            with socket.socket(fileno=os.dup(greeting.get(zmq.SRCFD))) as connection:
                dialled, host = _host(connection.getsockname()), _host(connection.getpeername())
            addresses = [_tcp(dialled, "*")] * 2  # of this machine's addresses, one that the engine is known to reach
        visit = Visit(self._context, int.from_bytes(identity, "little"), addresses, host)
        self._socket.send_multipart([identity, visit._init()])
        return visit


def _host(address: tuple[Any, ...]) -> str:
    host = str(address[0])
    return host.removeprefix("::ffff:") if "." in host else host


def _tcp(host: str, port: str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _resolved(address: str) -> str:
    """ZeroMQ binds no host names, wraps ports that are too large, and takes over a socket file that is in use."""
    scheme, _, place = address.partition("://")
    if scheme == "ipc" and place:
        path = Path(place).absolute()
        if len(os.fsencode(path)) + len("-01234567") > zmq.IPC_PATH_MAX_LEN:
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
    return _tcp(_host(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4]), port)


def _bind(one: zmq.Socket[bytes], address: str, cleanup: ExitStack) -> None:
    one.ipv6 = address.startswith("tcp://[")
    one.bind(address)
    if address.startswith("ipc://"):
        cleanup.callback(_remove, Path(address.removeprefix("ipc://")))


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()
