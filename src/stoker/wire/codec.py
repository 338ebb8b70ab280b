"""Encodes and decodes messages as the ZeroMQ frames that the engine sees, without a ROUTER's identity."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import msgpack

from stoker.wire.control import ControlReply, ControlRequest
from stoker.wire.messages import ABORT, ADD, CONTROL, GenerateRequest, OutputBatch
from stoker.wire.received import ReceivedBatch
from stoker.wire.tensors import Data, TensorFrames

Output = OutputBatch | ControlReply

_decode_control: Callable[[bytes], ControlRequest] = msgpack.Decoder(ControlRequest).decode
_decode_output: Callable[[bytes], Output] = msgpack.Decoder(Output).decode
_decode_received: Callable[[bytes], Output] = msgpack.Decoder(ReceivedBatch | ControlReply).decode
_inline = TensorFrames(None).write


class Abort(NamedTuple):
    rids: list[str]


Input = GenerateRequest | Abort | ControlRequest


class UndecodableError(ValueError):
    """A message that does not fit the schema. `rid` is set if it is a request whose id could be read."""

    def __init__(self, reason: object, rid: str | None = None) -> None:
        super().__init__(str(reason))
        self.rid = rid


def encode_input(message: Input) -> list[Data]:
    if isinstance(message, Abort):
        return [ABORT, msgpack.encode(message.rids)]
    tensors: list[Data] = []
    payload = msgpack.encode(message, enc_hook=TensorFrames(tensors).write)
    return [ADD if isinstance(message, GenerateRequest) else CONTROL, payload, *tensors]


def decode_input(frames: Sequence[Data]) -> Input:
    """Raises UndecodableError."""
    kind, payload = map(bytes, [*frames, b"", b""][:2])
    tensors = list(frames[2:])
    try:
        if kind == ADD:
            return msgpack.decode(payload, type=GenerateRequest, dec_hook=TensorFrames(tensors).read)
        if kind == ABORT:
            return Abort(msgpack.decode(payload, type=list[str]))
        if kind == CONTROL:
            return _decode_control(payload)
    except (ValueError, OverflowError, RecursionError) as error:
        raise UndecodableError(error, _salvage_rid(payload) if kind == ADD else None) from None
    raise UndecodableError(f"its type {kind[:8].hex()!r} is unknown")


def encode_output(message: Output) -> bytes:
    return msgpack.encode(message, enc_hook=_inline)


def decode_output(frame: bytes) -> Output:
    """Raises UndecodableError, also for `ENGINE_DEAD`, which is not msgpack."""
    return _decode_with(_decode_output, frame)


def decode_received(frame: bytes) -> Output:
    """Like `decode_output`, but a batch is a `ReceivedBatch`."""
    return _decode_with(_decode_received, frame)


def _decode_with(decode: Callable[[bytes], Output], frame: bytes) -> Output:
    try:
        return decode(frame)
    except (ValueError, OverflowError, RecursionError) as error:
        raise UndecodableError(error) from None


def _salvage_rid(payload: bytes) -> str | None:
    """Reads the id from the start of a msgpack array whose rest may be cut or damaged."""
    headers = {0xDC: 3, 0xDD: 5} | dict.fromkeys(range(0x92, 0xA0), 1)
    if not payload or payload[0] not in headers:
        return None
    rest = payload[headers[payload[0]] :]
    for _ in ("tag", "rid"):
        first = rest[0] if rest else 0
        width = {0xD9: 1, 0xDA: 2, 0xDB: 4}.get(first, 0)
        if not width and not 0xA0 <= first <= 0xBF:
            return None
        end = 1 + width + (int.from_bytes(rest[1 : 1 + width]) if width else first & 0x1F)
        value, rest = rest[:end], rest[end:]
    try:
        return msgpack.decode(value, type=str)
    except ValueError:
        return None
