"""Meeting engines and listening to them: one thread answers greetings, and each engine has one that receives."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from stoker.engine_client.registry import THREAD_PREFIX, EngineHandle
from stoker.wire.codec import Output, decode_output
from stoker.wire.gate import Gate, Visit
from stoker.wire.messages import OutputBatch
from stoker.wire.rows import Row, abort_row, to_rows

log = logging.getLogger(__name__)

_REGISTRATION_SECONDS = 600  # some engines load their model in the middle of the handshake


class Joined(NamedTuple):
    peer: EngineHandle


class Left(NamedTuple):
    """Nothing more will be heard from it. Whoever reads this calls `Reception.release`."""

    peer: EngineHandle


class _BatchHead(msgspec.Struct, array_like=True, tag=OutputBatch.__struct_config__.tag):
    rids: list[str]


class EngineListener:
    """`hear` gets each engine's rows and other replies, on that engine's thread."""

    def __init__(
        self,
        address: str,
        post: Callable[[Joined | Left], None],
        hear: Callable[[EngineHandle, list[Row] | Output], None],
    ) -> None:
        self._gate = Gate(address)
        self.address = self._gate.address
        self._post, self._hear = post, hear
        self._closing = False
        self._alarm, self._ring = os.pipe()
        self._visits: dict[Visit, threading.Thread] = {}
        self._newest: dict[int, Visit] = {}
        self._greeter = threading.Thread(target=self._greet, name=f"{THREAD_PREFIX}-greet", daemon=True)
        self._greeter.start()

    def release(self, link: Visit) -> None:
        link.close()
        del self._visits[link]

    def close(self) -> None:
        """No thread may be sending."""
        self._closing = True
        os.write(self._ring, b"!")
        self._greeter.join()
        for link, thread in self._visits.copy().items():
            thread.join()
            link.close()
        self._gate.close()
        os.close(self._alarm)
        os.close(self._ring)

    def _greet(self) -> None:
        while link := self._gate.next_visit(self._alarm):
            thread = threading.Thread(target=self._attend, args=(link,), name=f"{THREAD_PREFIX}-receive", daemon=True)
            self._newest[link.index], self._visits[link] = link, thread
            thread.start()

    def _attend(self, link: Visit) -> None:
        deadline = time.monotonic() + _REGISTRATION_SECONDS

        def check() -> None:
            if self._closing or self._newest[link.index] is not link or time.monotonic() > deadline:
                raise TimeoutError

        try:
            peer = EngineHandle(link, link.register(check))
        except (TimeoutError, ValueError, RecursionError) as error:
            if not isinstance(error, TimeoutError):
                log.error("Refused engine %d: its registration does not decode: %s", link.index, error)
            self.release(link)
            return
        self._post(Joined(peer))
        try:
            while not self._closing and (frame := link.receive_frame(self._alarm)) is not None:
                peer.watchdog.silent_checks = 0
                self._hear(peer, _read(frame))
        finally:
            self._post(Left(peer))


def _read(frame: bytes) -> list[Row] | Output:
    """The requests that a malformed batch names fail, since they have lost tokens or their end."""
    try:
        message = decode_output(frame)
        return to_rows(message) if isinstance(message, OutputBatch) else message
    except (ValueError, TypeError) as error:
        log.warning("Dropped an engine message that does not decode: %s", error)
    try:
        rids = msgspec.msgpack.decode(frame, type=_BatchHead).rids
    except (ValueError, RecursionError):
        return []
    return [abort_row(rid, "The engine's output could not be decoded") for rid in rids]
