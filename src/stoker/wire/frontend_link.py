"""The frontend's end of the wire."""

import logging
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq
from msgspec import msgpack

from stoker.wire.codec import Abort, Input, Output, UndecodableError, decode_output, encode_input
from stoker.wire.control import ControlRequest
from stoker.wire.handshake import Addresses, Init, Registration
from stoker.wire.messages import ENGINE_DEAD, GenerateRequest
from stoker.wire.sockets import open_socket

log = logging.getLogger(__name__)

_POLL_MS = 50


class Channel:
    """The input and output sockets of one engine, already bound. Sending and receiving may each have a thread."""

    def __init__(self, inputs: zmq.Socket[bytes], outputs: zmq.Socket[bytes]) -> None:
        self._input, self._output = inputs, outputs
        self._identity = b""
        self._hangups: list[zmq.Socket[bytes]] = []

    def send(self, message: Input) -> None:
        self._input.send_multipart([self._identity, *encode_input(message)])

    def add(self, request: GenerateRequest) -> None:
        self.send(request)

    def abort(self, rids: list[str]) -> None:
        self.send(Abort(rids))

    def control(self, request: ControlRequest) -> None:
        self.send(request)

    def receive(self, interrupt_fd: int | None = None) -> Output | None:
        """Sleep until the next message. None means that the engine is dead, or that `interrupt_fd` became readable."""
        while (frame := self.receive_frame(interrupt_fd)) is not None:
            try:
                return decode_output(frame)
            except UndecodableError as error:
                log.warning("Dropped an engine message that does not decode: %s", error)
        return None

    def receive_frame(self, interrupt_fd: int | None = None) -> bytes | None:
        """The same, without decoding it."""
        sources: list[Any] = [self._output, *self._hangups, *([] if interrupt_fd is None else [interrupt_fd])]
        ready = [source for source, _ in zmq.zmq_poll([(source, zmq.POLLIN) for source in sources])]
        # An engine's last rows can arrive just after the news of its end.
        if self._output not in ready and (interrupt_fd in ready or not self._output.poll(_POLL_MS)):
            return None
        frame = self._output.recv_multipart()[0]
        return None if frame == ENGINE_DEAD else frame

    def _init(self) -> bytes:
        inputs, outputs = (socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in (self._input, self._output))
        return msgpack.encode(Init(Addresses([inputs], [outputs])))

    def _read_registration(self, check: Callable[[], None]) -> Registration:
        self._identity, registration, *_ = _wait_for(self._input, check)
        return msgpack.decode(registration, type=Registration)


class FrontendLink(Channel):
    """The frontend's end, for one engine. Its sockets are files in `folder`, which must be private to the user."""

    def __init__(self, folder: Path) -> None:
        self._context = zmq.Context()
        self.address = f"ipc://{folder}/handshake"
        self._handshake = self._bind(zmq.ROUTER, self.address)
        super().__init__(
            self._bind(zmq.ROUTER, f"ipc://{folder}/input"), self._bind(zmq.PULL, f"ipc://{folder}/output")
        )
        # Collected together with its open sockets, a context would wait for them for ever.
        self.close = weakref.finalize(self, _close, self._context, self._handshake, self._input, self._output)
        self.close.atexit = False  # another thread may still be receiving then

    def _bind(self, kind: int, address: str) -> zmq.Socket[bytes]:
        socket = open_socket(self._context, kind, 0)
        socket.bind(address)
        return socket

    def accept(self, check: Callable[[], None] = lambda: None) -> Registration:
        """Wait for an engine to dial `address`. `check` is called now and then, and raises to give up."""
        identity, *_hello = _wait_for(self._handshake, check)
        self._handshake.send_multipart([identity, self._init()])
        _wait_for(self._handshake, check)
        return self._read_registration(check)


def _wait_for(socket: zmq.Socket[bytes], check: Callable[[], None]) -> list[bytes]:
    while not socket.poll(_POLL_MS):
        check()
    return socket.recv_multipart()


def _close(context: zmq.Context[Any], *sockets: zmq.Socket[bytes]) -> None:
    for socket in sockets:
        socket.close()
    context.term()
