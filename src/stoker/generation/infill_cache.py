"""Finished fill-in-the-middle replies, since editors ask again whenever the cursor comes back."""

import threading
from collections import OrderedDict

import msgspec

from stoker.generation.frames import Frame

_MOST_BYTES = 16 << 20
_ENTRY_BYTES = 256  # about what the key and the table spend on an entry


class ResultCache:
    """Drops the least recently used. Frames are kept encoded, so their size is known and no reader can change them."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._room = self._most_bytes = most_bytes
        self._lock = threading.Lock()

    def get(self, key: bytes) -> list[Frame] | None:
        with self._lock:
            if (encoded := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return msgspec.msgpack.decode(encoded, type=list[Frame])

    def put(self, key: bytes, frames: list[Frame]) -> None:
        encoded = msgspec.msgpack.encode(frames)
        with self._lock:
            if key in self._entries or len(encoded) + _ENTRY_BYTES > self._most_bytes:
                return
            self._entries[key] = encoded
            self._room -= len(encoded) + _ENTRY_BYTES
            while self._room < 0:
                self._room += len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES
