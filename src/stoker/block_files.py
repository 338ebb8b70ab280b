"""The disk cache's files: one for each block of a prefix, in one folder for each model and its numerics.

A block's name depends only on the tokens and media up to its end, so that it can be erased without loading any model.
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
# Tokens that stand for something else, such as a picture: the first and last position, and a hash of the content.
MediaRun = tuple[int, int, int]
# Magic with the format's version, the folder's name, the block's key, and the checksum of what follows.
_HEADER = struct.Struct("<8s32s32s16s")
_MAGIC = b"STOKKV01"


def root_key(salt: str) -> bytes:
    return hashlib.sha256(salt.encode()).digest()


def next_key(parent: bytes, block: Sequence[int], media: Sequence[MediaRun] = ()) -> bytes:
    """`media` holds the runs that begin in this block."""
    marks = b"".join(struct.pack("<3Q", *run) for run in media)
    return hashlib.sha256(parent + array("I", block).tobytes() + marks).digest()


def extend_keys(
    keys: list[bytes], count: int, tokens: Sequence[int], salt: str, media: Sequence[MediaRun], block: int
) -> None:
    """Until there are those of the first `count` blocks."""
    for start in range(len(keys) * block, count * block, block):
        begun = [run for run in media if start <= run[0] < start + block]
        keys.append(next_key(keys[-1] if keys else root_key(salt), tokens[start : start + block], begun))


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


def erase_beyond(tokens: Sequence[int], keep: int, salt: str = "", media: Sequence[MediaRun] = ()) -> None:
    """Erase the blocks that reach beyond the first `keep` tokens."""
    keys: list[bytes] = []
    extend_keys(keys, len(tokens) // BLOCK_TOKENS, tokens, salt, media, BLOCK_TOKENS)
    erase_keys(keys[keep // BLOCK_TOKENS :])
