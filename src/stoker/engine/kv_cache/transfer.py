"""Moving a prompt's pages from the engine that prefills to the one that decodes, over TCP.

The decoding side sends a room and the number of blocks that it has. The other answers with a record for each further
block: a kind, a length, and the block as a file of the disk tier. Until the room is filled, it sends pulses.
"""

import logging
import socket
import socketserver
import struct
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from stoker import block_files
from stoker.engine.kv_cache.blocks import KVBlocks
from stoker.errors import EngineError

log = logging.getLogger(__name__)

_ASK = struct.Struct("<QI")
_RECORD = struct.Struct("<BI")
_PART, _WHOLE, _PULSE = range(3)
_PULSE_SECONDS = 1
_OPENING_SECONDS = 3  # for which a room that has not been opened is waited for
_PATIENCE_SECONDS = 6  # with a silent peer
_ROOM_SECONDS = 30  # from its filling
_ROOMS_BYTES = 2 << 30


@dataclass
class _Room:
    parcel: KVBlocks | None = None
    filled_at: float = 0


class KVTransferServer(socketserver.ThreadingTCPServer):
    """The prefilling side. Like the wire, it has no authentication beyond the room's 64 random bits."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._rooms: dict[int, _Room] = {}
        self._changed = threading.Condition()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise EngineError(f"cannot hand out pages at {host}:{port}: {error.strerror}") from None
        threading.Thread(target=self.serve_forever, name="stoker-rooms", daemon=True).start()

    def __len__(self) -> int:
        return len(self._rooms)

    def open(self, number: int) -> None:
        with self._changed:
            self._rooms[number] = _Room()
            self._changed.notify_all()

    def fill(self, number: int, parcel: KVBlocks) -> None:
        """With an empty parcel, whoever waits does the prefill."""
        with self._changed:
            self._rooms.pop(number, None)
            self._rooms[number] = _Room(parcel, time.monotonic())
            self._changed.notify_all()

    def service_actions(self) -> None:
        """Rooms that nobody came for expire, and sooner if they hold too much. The newest may be of any size."""
        with self._changed:
            held = 0
            for number, room in reversed(list(self._rooms.items())):
                if room.parcel:
                    if held > _ROOMS_BYTES or time.monotonic() > room.filled_at + _ROOM_SECONDS:
                        del self._rooms[number]
                    held += room.parcel.size

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        request.settimeout(_PATIENCE_SECONDS)
        with suppress(OSError, struct.error), request.makefile("rb") as stream:
            number, skipped = _ASK.unpack(stream.read(_ASK.size))
            while (parcel := self._take(number)) is None:
                request.sendall(_RECORD.pack(_PULSE, 0))
            for key, (whole, data) in list(parcel.pages.items())[skipped:]:
                header = block_files.header(self._fingerprint, key, data)
                request.sendall(_RECORD.pack(_WHOLE if whole else _PART, len(header) + len(data)) + header)
                request.sendall(data)

    def _take(self, number: int) -> KVBlocks | None:
        """None while the room's request is being served."""
        with self._changed:
            if not self._changed.wait_for(lambda: number in self._rooms, _OPENING_SECONDS):
                return KVBlocks()
            if self._changed.wait_for(lambda: self._rooms.get(number) != _Room(), _PULSE_SECONDS):
                return self._rooms.pop(number, _Room()).parcel or KVBlocks()
        return None


def fetch(
    address: tuple[str, int], room: int, keys: list[bytes], skipped: int, fingerprint: str, largest: int
) -> Future[KVBlocks]:
    """The blocks of `keys` beyond the first `skipped`, as far as they arrive whole. Cancelling ends the transfer."""
    future: Future[KVBlocks] = Future()
    parcel = KVBlocks()

    def read_page(stream: BinaryIO, key: bytes) -> None:
        kind = _PULSE
        while kind == _PULSE:
            if future.cancelled():
                raise ValueError("its request has ended")
            kind, size = _RECORD.unpack(stream.read(_RECORD.size))
        if size > largest or (data := block_files.payload(fingerprint, key, stream.read(size))) is None:
            raise ValueError("a page is damaged, or of another model")
        parcel.pages[key] = kind == _WHOLE, data

    def run() -> None:
        try:
            with socket.create_connection(address, _PATIENCE_SECONDS) as peer, peer.makefile("rb") as stream:
                peer.sendall(_ASK.pack(room, skipped))
                for key in keys[skipped:]:
                    read_page(stream, key)
        except (OSError, ValueError, struct.error) as error:
            if not future.cancelled():
                reason = "it ended early" if isinstance(error, struct.error) else error
                log.warning("A transfer from %s:%d failed, so the rest is prefilled here: %s", *address, reason)
        finally:
            if future.set_running_or_notify_cancel():
                future.set_result(parcel)

    threading.Thread(target=run, name="stoker-fetch", daemon=True).start()
    return future
