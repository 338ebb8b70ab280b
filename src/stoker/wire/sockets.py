"""What the sockets at both ends have in common.

The frontend binds all three and the engine connects. Like a ZeroMQ socket, a link's input side and its output side
each belong to one thread at a time.
"""

from typing import Any

import zmq


def open_socket(context: zmq.Context[Any], kind: int, linger_ms: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger = linger_ms
    # At its high-water mark a ROUTER drops messages without a word, and a PUSH would stall the engine.
    socket.sndhwm = socket.rcvhwm = 0
    return socket


def identity_of(engine_index: int) -> bytes:
    return engine_index.to_bytes(2, "little")
