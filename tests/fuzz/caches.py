"""Damage to packed weights or to KV blocks costs only the time to compute them again."""

import io
import struct
from contextlib import suppress

from stoker import block_files
from stoker.engine.kv_cache import transfer
from stoker.engine.kv_cache.disk import DiskCache
from stoker.models.weight_cache import open_pack
from tests.engine.driving import request, run_one, wait_for_writes
from tests.fuzz.target import Target
from tests.runtimes.native.families.engines import hybrid_engine
from tests.runtimes.native.families.tiny import write_family

KV_MODELS = ["qwen3", "mistral_window", "qwen3_5"]  # KV blocks; a window; KV blocks and a recurrent state
# A block is too large to be an input. An input holds a model, flags, a position, the number of bytes to delete there,
# and then the bytes to insert.
_EDIT = struct.Struct("<BBHH")
_NEW_CHECKSUM, _AT_SNAPSHOT, _TO_THE_END = 1, 2, 4


def packed_weights(folder):
    weights = bytes(range(100))

    def open_it():
        return open_pack("model", "version", len(weights), folder, lambda: [memoryview(weights)])

    file = open_it().file

    def check(data):
        file.write_bytes(data)
        assert open_it().memory[:] == weights

    return Target(check, [file.read_bytes()])


class StoredBlock:
    """A native engine, and the file of the one block that its request can reuse."""

    def __init__(self, folder, family):
        path = write_family(family, folder / family)
        self._engine = hybrid_engine(path, slots=6, tokens=256, disk=lambda name: DiskCache(name, 1 << 30))
        self._cache = self._engine.scheduler.cache
        self._request = request("a", range(3, 36), 1)
        (self._key,) = block_files.block_keys(self._request.prompt_ids, "", ())
        self._file = self._cache.disk._folder / block_files.file_name(self._key, resumable=True)
        self.expected = self._run()
        self.contents = self._file.read_bytes()
        self.data = bytes(self._cache.disk.read(self._key, resumable=True))
        self.snapshot_start = self._engine.scheduler.runtime.pool.block_bytes % len(self.data)

    def with_header(self, data):
        return block_files.header(self._file.parent.name, self._key, True, data) + data

    def run_with(self, contents):
        self._cache.disk.discard([self._key])
        self._file.write_bytes(contents)
        return self._run()

    def _run(self):
        outcome = run_one(self._engine, self._request)
        wait_for_writes(self._cache.disk)
        while self._cache.evict():
            pass
        return outcome


def kv_block(folder):
    blocks = [StoredBlock(folder, family) for family in KV_MODELS]

    def check(data):
        model, flags, position, deleted = _EDIT.unpack_from(data.ljust(_EDIT.size, b"\0"))
        block = blocks[model % len(blocks)]
        original = block.data if flags & _NEW_CHECKSUM else block.contents
        position += block.snapshot_start if flags & _AT_SNAPSHOT else 0
        rest = b"" if flags & _TO_THE_END else original[position + deleted :]
        edited = original[:position] + data[_EDIT.size :] + rest
        outcome = block.run_with(block.with_header(edited) if flags & _NEW_CHECKSUM else edited)
        # Nothing can tell that other values under a right checksum are wrong.
        assert outcome == block.expected or (flags & _NEW_CHECKSUM and len(edited) == len(original))

    seeds = [_EDIT.pack(model, flags, 0, 8) + bytes(8) for model in range(len(blocks)) for flags in range(4)]
    return Target(check, seeds)


def kv_transfer(folder):
    fingerprint = "m" * 32
    blocks = {bytes([index]) * 32: (index == 1, bytes([index]) * 9) for index in range(3)}
    sent = b"".join(transfer.record_header(fingerprint, key, *block) + block[1] for key, block in blocks.items())

    def check(data):
        stream = io.BytesIO(data)
        with suppress(ValueError):
            for key, block in blocks.items():
                assert transfer.read_block(stream, fingerprint, key, 1000, lambda: False) == block

    return Target(check, [sent, transfer._RECORD.pack(transfer._HEARTBEAT, 0) + sent])
