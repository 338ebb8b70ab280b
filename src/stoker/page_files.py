"""The disk cache's files: one for each block of a prefix, in one folder for each model and its numerics.

A block's name depends only on the tokens up to its end, so that it can be erased without loading any model.
"""

import hashlib
import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from stoker.home import cache_folder

BLOCK_TOKENS = 32
# Magic with the format's version, the folder's name, the block's key, and the checksum of what follows.
_HEADER = struct.Struct("<8s32s32s16s")
_MAGIC = b"STOKKV01"


def root_key(salt: str) -> bytes:
    return hashlib.sha256(salt.encode()).digest()


def next_key(parent: bytes, block: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + array("I", block).tobytes()).digest()


def file_name(key: bytes, resumable: bool) -> str:
    """Where a model's state cannot rewind, only the blocks that carry a snapshot can be continued from."""
    return f"{key.hex()}.{'whole' if resumable else 'part'}"


def header(model: str, key: bytes, data: bytes | memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, model.encode(), key, xxhash.xxh3_128_digest(data))


def payload(model: str, key: bytes, contents: bytes) -> memoryview | None:
    """None if the file is damaged, or is of another block, model or version."""
    data = memoryview(contents)[_HEADER.size :]
    return data if contents[: _HEADER.size] == header(model, key, data) else None


def root_folder() -> Path:
    return cache_folder("kv")


def erase_from(folder: Path, keys: Sequence[bytes]) -> None:
    for key in keys:
        for resumable in (True, False):
            with suppress(OSError):
                (folder / file_name(key, resumable)).unlink()


def erase_keys(keys: Sequence[bytes]) -> None:
    """For every model."""
    with suppress(OSError):
        for folder in root_folder().iterdir():
            erase_from(folder, keys)


def erase_beyond(tokens: Sequence[int], keep: int, salt: str = "") -> None:
    """Erase the blocks that reach beyond the first `keep` tokens."""
    keys = [root_key(salt)]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        keys.append(next_key(keys[-1], tokens[end - BLOCK_TOKENS : end]))
    erase_keys(keys[1 + keep // BLOCK_TOKENS :])
