"""The keys of KV blocks, and their files in the disk cache, which has one folder for each fingerprint.

A key depends only on the salt, tokens and media up to the block's end, so a file can be erased without loading a model.
"""

import hashlib
import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from stoker._kernels import BLOCK_TOKENS as BLOCK_TOKENS
from stoker.home import cache_folder

# The first and last position of tokens whose embeddings are replaced, as for an image, and a hash of the content.
MediaRun = tuple[int, int, int]
# The header holds the format's magic and version, the fingerprint, the block's key and a checksum.
_HEADER = struct.Struct("<8s32s32s16s")
_MAGIC = b"STOKKV02"


def extend_keys(
    keys: list[bytes], count: int, tokens: Sequence[int], salt: str, media: Sequence[MediaRun], block: int
) -> None:
    """Appends to `keys` until it has those of the first `count` blocks."""
    for start in range(len(keys) * block, count * block, block):
        parent = keys[-1] if keys else hashlib.sha256(salt.encode()).digest()
        new_media = b"".join(struct.pack("<3Q", *run) for run in media if start <= run[0] < start + block)
        keys.append(hashlib.sha256(parent + array("I", tokens[start : start + block]).tobytes() + new_media).digest())


def block_keys(tokens: Sequence[int], salt: str, media: Sequence[MediaRun]) -> list[bytes]:
    keys: list[bytes] = []
    extend_keys(keys, len(tokens) // BLOCK_TOKENS, tokens, salt, media, BLOCK_TOKENS)
    return keys


def file_name(key: bytes, resumable: bool) -> str:
    """If a model's state cannot be truncated, only a block that carries a snapshot is resumable."""
    return f"{key.hex()}.{'whole' if resumable else 'part'}"


def header(fingerprint: str, key: bytes, resumable: bool, data: bytes | memoryview) -> bytes:
    """The checksum also covers `resumable`, since a block that is mistaken for a snapshot gives wrong logits."""
    checksum = xxhash.xxh3_128(fingerprint.encode() + key + bytes([resumable]))
    checksum.update(data)
    return _HEADER.pack(_MAGIC, fingerprint.encode(), key, checksum.digest())


def payload(fingerprint: str, key: bytes, resumable: bool, contents: bytes) -> memoryview | None:
    """Returns None if the file is damaged, or belongs to another block, fingerprint or version."""
    data = memoryview(contents)[_HEADER.size :]
    return data if contents[: _HEADER.size] == header(fingerprint, key, resumable, data) else None


def root_folder() -> Path:
    return cache_folder("kv")


def erase_from(folder: Path, keys: Sequence[bytes]) -> None:
    for key in keys:
        for resumable in (True, False):
            with suppress(OSError):
                (folder / file_name(key, resumable)).unlink()


def erase_keys(keys: Sequence[bytes]) -> None:
    """Erases the blocks for every model."""
    with suppress(OSError):
        for folder in root_folder().iterdir():
            erase_from(folder, keys)


def erase_beyond(tokens: Sequence[int], keep: int, salt: str = "", media: Sequence[MediaRun] = ()) -> None:
    """Erases the blocks that extend past the first `keep` tokens."""
    erase_keys(block_keys(tokens, salt, media)[keep // BLOCK_TOKENS :])
