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
from stoker.wire.messages import ENGINE_DEAD, Addresses, GenerateRequest, Init, Registration
from stoker.wire.sockets import open_socket

log = logging.getLogger(__name__)

_POLL_MS = 50


class FrontendLink:
    """The frontend's end, for one engine. Its sockets are files in `folder`, which must be private to the user."""

    def __init__(self, folder: Path) -> None:
        self._context = zmq.Context()
        self._identity = b""
        self.address = f"ipc://{folder}/handshake"
        self._addresses = Addresses([f"ipc://{folder}/input"], [f"ipc://{folder}/output"])
        self._handshake = self._bind(zmq.ROUTER, self.address)
        self._input = self._bind(zmq.ROUTER, self._addresses.inputs[0])
        self._output = self._bind(zmq.PULL, self._addresses.outputs[0])
        # Collected together with its open sockets, a context would wait for them for ever.
        self.close = weakref.finalize(self, _close, self._context, self._handshake, self._input, self._output)
        self.close.atexit = False  # another thread may still be receiving then

    def _bind(self, kind: int, address: str) -> zmq.Socket[bytes]:
        socket = open_socket(self._context, kind, 0)
        socket.bind(address)
        return socket

    def accept(self, check: Callable[[], None]) -> Registration:
        """Wait for an engine to dial `address`. `check` is called now and then, and raises to give up."""

        def receive(socket: zmq.Socket[bytes]) -> list[bytes]:
            while not socket.poll(_POLL_MS):
                check()
            return socket.recv_multipart()

        identity, _hello = receive(self._handshake)
        self._handshake.send_multipart([identity, msgpack.encode(Init(self._addresses))])
        receive(self._handshake)
        self._identity, registration = receive(self._input)
        return msgpack.decode(registration, type=Registration)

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
        sources: list[tuple[Any, int]] = [(self._output, zmq.POLLIN)]
        if interrupt_fd is not None:
            sources.append((interrupt_fd, zmq.POLLIN))
        while any(source is self._output for source, _ in zmq.zmq_poll(sources)):
            frame = self._output.recv_multipart()[0]
            if frame == ENGINE_DEAD:
                break
            try:
                return decode_output(frame)
            except UndecodableError as error:
                log.warning("Dropped an engine message that does not decode: %s", error)
        return None


def _close(context: zmq.Context[Any], *sockets: zmq.Socket[bytes]) -> None:
    for socket in sockets:
        socket.close()
    context.term()
