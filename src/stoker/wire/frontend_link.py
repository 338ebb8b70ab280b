"""The frontend's end of the wire. Each engine gets its own sockets, as a shared one could not tell which has died."""

import errno
import logging
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import zmq
from msgspec import msgpack

from stoker.errors import EngineError
from stoker.protocol.engine import EngineSpec, EngineState, Forget
from stoker.protocol.output import EngineOutput, aborted
from stoker.protocol.request import EngineRequest
from stoker.wire.choices import PreviousChoice
from stoker.wire.codec import Abort, Input, Output, UndecodableError, decode_output, decode_received, encode_input
from stoker.wire.control import ControlRequest, GetState, SetState, StateReply
from stoker.wire.handshake import Addresses, Greeting, Init, Registration, from_registration
from stoker.wire.messages import ENGINE_DEAD, GenerateRequest, OutputBatch, to_rows
from stoker.wire.outputs import UNDECODABLE, from_row
from stoker.wire.requests import to_message
from stoker.wire.sockets import bind, has_spare_descriptors, host_of, open_socket, readable, resolve, tcp_address

log = logging.getLogger(__name__)

_POLL_MS = 50
# ZeroMQ's heartbeat finds an engine whose host has gone without closing its sockets.
_HEARTBEAT_MS = 5_000
_HEARTBEAT_TIMEOUT_MS = 30_000
_COPIED_BYTES = 4 << 20  # more than a window of audio
_MAX_SOCKETS = 16_384
_MAX_GREETING_BYTES = 1 << 16


class _Channel:
    """One engine's input and output sockets. One thread may send while another receives."""

    def __init__(self, context: zmq.Context[Any], addresses: list[str], cleanup: ExitStack) -> None:
        self._input = cleanup.enter_context(open_socket(context, zmq.ROUTER, 0))
        self._output = cleanup.enter_context(open_socket(context, zmq.PULL, 0))
        self._identity = b""
        self._engine_fd: object = None  # of its connection to the input socket
        self._has_left = False
        self._monitors: list[zmq.Socket[bytes]] = []
        self._joined: set[zmq.Socket[bytes]] = set()  # the monitors that have reported the engine's connection
        if addresses[0].startswith("tcp://"):
            self._input.heartbeat_ivl = _HEARTBEAT_MS
            self._input.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
        # Sending without a copy logs an error while the interpreter exits, when a transcription may still be sending.
        self._input.copy_threshold = _COPIED_BYTES
        bound = []
        for one, address in zip((self._input, self._output), addresses, strict=True):
            # An event that nobody reads would block all sockets, so the reader is made first and closed last.
            monitor = cleanup.enter_context(open_socket(context, zmq.PAIR, 0))
            events = f"inproc://{secrets.token_hex()}"
            one.monitor(events, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED)
            monitor.connect(events)
            cleanup.callback(one.disable_monitor)
            self._monitors.append(monitor)
            bound.append(bind(one, address, cleanup))
        self._init = Init(Addresses(bound[:1], bound[1:]))

    def send(self, message: Input) -> None:
        self._input.send_multipart([self._identity, *encode_input(message)], copy=False)

    def abort(self, rids: list[str]) -> None:
        self.send(Abort(rids))

    def receive_frame(self, interrupt_fd: int | None = None) -> bytes | None:
        """Waits for the next message. Returns None if the engine is dead, or if `interrupt_fd` becomes readable."""
        sources = [self._output, *self._monitors, *([] if interrupt_fd is None else [interrupt_fd])]
        while not self._has_left and self._output not in (ready := readable(sources)):
            if interrupt_fd in ready:
                return None
            self._has_left = any(self._reports_leaving(monitor) for monitor in ready)
        if self._has_left and not self._output.poll(_POLL_MS):  # The last outputs can arrive just after the event.
            return None
        frame = self._output.recv_multipart()[0]
        return None if frame == ENGINE_DEAD else frame

    def _reports_leaving(self, monitor: zmq.Socket[bytes]) -> bool:
        """Anyone can open and close a connection to an encrypted port, so only the engine's own counts there."""
        event, fd = struct.unpack("=hi", monitor.recv_multipart()[0])
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._joined.add(monitor)  # Before this, another connection may have had the engine's descriptor.
            return False
        is_engine = not self._input.curve_server or (monitor in self._joined and fd == self._engine_fd)
        return is_engine or event == zmq.EVENT_MONITOR_STOPPED

    def _read_registration(self, check: Callable[[], None]) -> Registration:
        while not self._input.poll(_POLL_MS):
            check()
        identity, registration, *_ = self._input.recv_multipart(copy=False)
        self._identity, self._engine_fd, self._has_left = identity.bytes, registration.get(zmq.SRCFD), False
        return msgpack.decode(registration.buffer, type=Registration)


_C = TypeVar("_C", bound=_Channel)


class _BatchHead(msgspec.Struct, array_like=True, tag=OutputBatch.__struct_config__.tag):
    rids: list[str]


class EngineConnection(_Channel):
    """The connection to one engine, in Stoker's own types. It lasts until either socket disconnects."""

    def __init__(self, context: zmq.Context[Any], addresses: list[str], rank: int, host: str | None) -> None:
        self.rank = rank
        self.host = host  # It is None for an engine that came through a socket file.
        self._previous: PreviousChoice | None = None
        with ExitStack() as cleanup:
            super().__init__(context, addresses, cleanup)
            self.close = cleanup.pop_all().close

    def read_spec(self, check: Callable[[], None]) -> EngineSpec:
        """Calls `check` while it waits, which may raise to give up. Raises ValueError for a malformed message."""
        spec = from_registration(self._read_registration(check))
        self._previous = PreviousChoice() if spec.info and spec.info.reads_repeated_fields else None
        return spec

    def submit(self, request: EngineRequest, *, foreign: bool = False) -> None:
        self.send(to_message(request, self._previous, foreign=foreign))

    def forget(self, what: Forget) -> None:
        self.send(SetState(server_args={"forget": what}))

    def drop_adapter(self, digest: str) -> None:
        self.send(SetState(server_args={"drop_adapter": digest}))

    def request_state(self) -> None:
        self.send(GetState())

    def decode(self, frame: bytes) -> list[EngineOutput] | EngineState:
        """The requests that a malformed batch names are aborted, since they have lost tokens or their final output."""
        try:
            message = decode_received(frame)
            if isinstance(message, StateReply):
                return msgspec.convert(message.internal_state, EngineState)
            return list(map(from_row, to_rows(message))) if isinstance(message, OutputBatch) else []
        except (ValueError, TypeError) as error:
            log.warning("Dropped a message of engine %d that does not decode: %s", self.rank, error)
        try:
            rids = msgpack.decode(frame, type=_BatchHead).rids
        except (ValueError, RecursionError):
            return []
        return [aborted(rid, UNDECODABLE) for rid in rids]

    def disconnect(self) -> None:
        """Makes the receiving thread see the engine as dead. Only the sending thread may call this."""
        self._input.disable_monitor()


class HandshakeSocket:
    """Listens for engines at `tcp://HOST:PORT` or `ipc://PATH`. Raises EngineError if it cannot bind that."""

    def __init__(self, address: str, suffix_length: int = len("-01234567")) -> None:
        if not has_spare_descriptors():
            raise EngineError(f"cannot listen for engines at {address}: {os.strerror(errno.EMFILE)}")
        with ExitStack() as cleanup:
            self.context = zmq.Context()
            cleanup.callback(self.context.term)
            self.context.max_sockets = min(_MAX_SOCKETS, int(self.context.get(zmq.SOCKET_LIMIT)))
            self._socket = cleanup.enter_context(open_socket(self.context, zmq.ROUTER, 0))
            self._socket.router_handover = True  # An engine may be back before its old connection has dropped.
            self._socket.maxmsgsize = _MAX_GREETING_BYTES
            try:
                self.address = bind(self._socket, resolve(address, suffix_length), cleanup)
            except (OSError, ValueError, zmq.ZMQError) as error:
                reason = os.strerror(error.errno) if isinstance(error, zmq.ZMQError) and error.errno else error
                raise EngineError(f"cannot listen for engines at {address}: {reason}") from None
            self.close = cleanup.pop_all().close  # Every connection must be closed first.

    @property
    def reachable(self) -> bool:
        """False if the socket's file has been removed."""
        return not self.address.startswith("ipc://") or os.access(self.address.removeprefix("ipc://"), os.F_OK)

    def accept(self, interrupt_fd: int) -> EngineConnection | None:
        """Waits for an engine's HELLO, and answers it. Returns None if `interrupt_fd` becomes readable."""
        while interrupt_fd not in readable([self._socket, interrupt_fd]):
            if not has_spare_descriptors():  # An engine greets only once, so its greeting must wait in the socket.
                readable([interrupt_fd], _POLL_MS)
            elif connection := self.answer(self._connect):
                return connection
        return None

    def answer(self, open_channel: Callable[[bytes, zmq.Frame], _C]) -> _C | None:
        """Waits briefly for a greeting. If it is a HELLO, opens a channel and sends the engine its addresses."""
        if not self._socket.poll(_POLL_MS):
            return None
        identity, greeting, *_ = self._socket.recv_multipart(copy=False)
        try:
            if msgpack.decode(greeting.bytes, type=Greeting).status == "HELLO":
                channel = open_channel(identity.bytes, greeting)
                self._socket.send_multipart([identity, msgpack.encode(channel._init)])
                return channel
        except (OSError, ValueError, RecursionError, zmq.ZMQError) as error:
            log.warning("Could not answer an engine's greeting: %s", error)
        return None

    def _connect(self, identity: bytes, greeting: zmq.Frame) -> EngineConnection:
        if len(identity) != 2:
            raise ValueError("its identity is not an index of two bytes")
        rank = int.from_bytes(identity, "little")
        if self.address.startswith("ipc://"):
            addresses = [f"{self.address}-{secrets.token_hex(4)}" for _ in range(2)]
            return EngineConnection(self.context, addresses, rank, None)
        with socket.socket(fileno=socket.dup(greeting.get(zmq.SRCFD))) as tcp:
            # Of this machine's addresses, the engine is known to reach the one that it dialled.
            addresses = [tcp_address(host_of(tcp.getsockname()), "*")] * 2
            return EngineConnection(self.context, addresses, rank, host_of(tcp.getpeername()))


class FrontendLink(_Channel):
    """A program's link to one engine. Its sockets are files in `folder`, which must be private to the user."""

    def __init__(self, folder: Path) -> None:
        with ExitStack() as cleanup:
            self._handshake = HandshakeSocket(f"ipc://{folder}/handshake", suffix_length=0)
            cleanup.callback(self._handshake.close)
            self.address = self._handshake.address
            super().__init__(self._handshake.context, [f"ipc://{folder}/input", f"ipc://{folder}/output"], cleanup)
            # A new engine has the identity of the dead one, whose connection the socket may not have dropped yet.
            self._input.router_handover = True
            # A context that is collected together with its open sockets would wait for them for ever.
            self.close = weakref.finalize(self, cleanup.pop_all().close)
        self.close.atexit = False  # Another thread may still be receiving at exit.

    def accept(self, check: Callable[[], None] = lambda: None) -> Registration:
        """Waits for an engine to dial `address`. Calls `check` meanwhile, which may raise to give up."""
        while not self._handshake.answer(lambda *_: self._forget_engine()):
            check()
        return self._read_registration(check)

    def _forget_engine(self) -> Self:
        self._joined.clear()
        for monitor in self._monitors:
            while monitor.poll(0):
                monitor.recv_multipart()
        return self

    def add(self, request: GenerateRequest) -> None:
        self.send(request)

    def control(self, request: ControlRequest) -> None:
        self.send(request)

    def receive(self, interrupt_fd: int | None = None) -> Output | None:
        """Like `receive_frame`, but decodes the message."""
        while (frame := self.receive_frame(interrupt_fd)) is not None:
            try:
                return decode_output(frame)
            except UndecodableError as error:
                log.warning("Dropped an engine message that does not decode: %s", error)
        return None
