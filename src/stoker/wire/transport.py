"""The two ends of the wire. The frontend binds all three sockets and the engine connects.

Like a ZeroMQ socket, a link's input side and its output side each belong to one thread at a time.
"""

import logging
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import zmq
from msgspec import msgpack

from stoker.errors import EngineError
from stoker.wire.control import ControlReply, ControlRequest
from stoker.wire.messages import (
    ABORT,
    ADD,
    CONTROL,
    ENGINE_DEAD,
    Addresses,
    GenerateRequest,
    Greeting,
    Init,
    OutputBatch,
    Registration,
)

log = logging.getLogger(__name__)

_LINGER_MS = 1000
_POLL_MS = 50
_decode_request = msgpack.Decoder(GenerateRequest).decode
_decode_control: Callable[[bytes], ControlRequest] = msgpack.Decoder(ControlRequest).decode
_decode_output: Callable[[bytes], OutputBatch | ControlReply] = msgpack.Decoder(OutputBatch | ControlReply).decode


class Abort(NamedTuple):
    rids: list[str]


class Undecodable(NamedTuple):
    """A request that does not fit the schema, but whose id could be read, so that it can be answered."""

    rid: str
    reason: str


Input = GenerateRequest | Abort | ControlRequest | Undecodable


def _socket(context: zmq.Context[Any], kind: int, linger_ms: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger = linger_ms
    # At its high-water mark a ROUTER drops messages without a word, and a PUSH would stall the engine.
    socket.sndhwm = socket.rcvhwm = 0
    return socket


class EngineLink:
    """The engine's end. Making one shakes hands, which waits for a frontend at `address`."""

    def __init__(self, address: str, index: int, registration: Registration) -> None:
        self._context = zmq.Context()
        identity = index.to_bytes(2, "little")
        try:
            with self._connect(zmq.DEALER, address, identity) as handshake:
                handshake.send(msgpack.encode(Greeting("HELLO")))
                addresses = msgpack.decode(handshake.recv(), type=Init).addresses
                if not addresses.inputs or not addresses.outputs:
                    raise EngineError(f"the frontend at {address} named no input or no output address")
                handshake.send(msgpack.encode(Greeting("READY")))
            self._input = self._connect(zmq.DEALER, addresses.inputs[0], identity)
            self._input.send(msgpack.encode(registration))
            self._output = self._connect(zmq.PUSH, addresses.outputs[0])
        except BaseException as error:
            self._context.destroy(linger=0)
            if isinstance(error, zmq.ZMQError | msgspec.DecodeError):
                raise EngineError(f"cannot shake hands with a frontend at {address}: {error}") from None
            raise

    def _connect(self, kind: int, address: str, identity: bytes | None = None) -> zmq.Socket[bytes]:
        socket = _socket(self._context, kind, _LINGER_MS)
        if identity is not None:
            socket.identity = identity
        try:
            socket.connect(address)
        except zmq.ZMQError:
            socket.close()
            raise
        return socket

    def receive(self, *, wait_ms: int | None) -> list[Input]:
        """Every message that has arrived, after waiting so long for the first. None waits for as long as it takes."""
        messages = []
        while self._input.poll(wait_ms):
            wait_ms = 0
            if (message := _decode_input(self._input.recv_multipart())) is not None:
                messages.append(message)
        return messages

    def send(self, message: OutputBatch | ControlReply) -> None:
        self._output.send(msgpack.encode(message))

    def close(self) -> None:
        """Tell the frontend that this engine is gone."""
        self._output.send(ENGINE_DEAD)
        self._context.destroy()


def _decode_input(frames: list[bytes]) -> Input | None:
    kind, payload = frames[0], frames[1] if len(frames) > 1 else b""
    try:
        if kind == ADD:
            return _decode_request(payload)
        if kind == ABORT:
            return Abort(msgpack.decode(payload, type=list[str]))
        if kind == CONTROL:
            return _decode_control(payload)
        log.warning("Dropped a message of unknown type %s", kind[:8].hex())
    except (ValueError, RecursionError) as error:
        if kind == ADD and (rid := _salvage_rid(payload)) is not None:
            return Undecodable(rid, str(error))
        log.warning("Dropped a message that does not decode: %s", error)
    return None


def _salvage_rid(payload: bytes) -> str | None:
    try:
        return msgpack.decode(msgpack.decode(payload, type=list[msgspec.Raw])[1], type=str)
    except (ValueError, RecursionError, IndexError):
        return None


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
        socket = _socket(self._context, kind, 0)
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

    def add(self, request: GenerateRequest) -> None:
        self._input.send_multipart([self._identity, ADD, msgpack.encode(request)])

    def abort(self, rids: list[str]) -> None:
        self._input.send_multipart([self._identity, ABORT, msgpack.encode(rids)])

    def control(self, request: ControlRequest) -> None:
        self._input.send_multipart([self._identity, CONTROL, msgpack.encode(request)])

    def receive(self, interrupt_fd: int | None = None) -> OutputBatch | ControlReply | None:
        """Sleep until the next message. None means that the engine is dead, or that `interrupt_fd` became readable."""
        sources: list[tuple[Any, int]] = [(self._output, zmq.POLLIN)]
        if interrupt_fd is not None:
            sources.append((interrupt_fd, zmq.POLLIN))
        while any(source is self._output for source, _ in zmq.zmq_poll(sources)):
            frame = self._output.recv_multipart()[0]
            if frame == ENGINE_DEAD:
                break
            try:
                return _decode_output(frame)
            except msgspec.DecodeError as error:
                log.warning("Dropped an engine message that does not decode: %s", error)
        return None


def _close(context: zmq.Context[Any], *sockets: zmq.Socket[bytes]) -> None:
    for socket in sockets:
        socket.close()
    context.term()
