"""A digest of the bytes of a model's weights. It identifies them in the caches, and on another host."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from stoker.errors import ModelError
from stoker.home import cache_folder
from stoker.progress import with_byte_progress

if TYPE_CHECKING:
    from stoker.models.formats.lora import Lora

_DIGITS = 32
_READ_BYTES = 256 << 10

_digests: dict[tuple[Path, tuple[int, ...]], str] = {}


def weights_digest(files: Iterable[Path]) -> str:
    """Returns an empty string if there are no files."""
    digests = "".join(sorted(map(_file_digest, files)))
    return digests and xxhash.xxh3_128_hexdigest(digests.encode())


def lora_digest(lora: "Lora") -> str:
    """Covers all that decides an adapter's effect, and is the same for a copy of its files."""
    scales = sorted((name, module.scale) for name, module in lora.modules.items())
    try:
        weights = weights_digest({module.a.file for module in lora.modules.values()})
    except OSError as error:
        raise ModelError(f"{lora.path} cannot be read: {error.strerror}") from None
    return xxhash.xxh3_128_hexdigest(json.dumps([weights, scales]).encode())


def file_stamp(file: Path) -> tuple[int, ...]:
    """Changes whenever the file does. A program can restore the modification time, but not the change time."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _file_digest(file: Path) -> str:
    """Links to one file share a digest. Progress shows the link's name, as the target's name may be a hash."""
    key = file.resolve(), file_stamp(file)
    if key not in _digests:
        _digests[key] = _read_digest(*key, file.name)
    return _digests[key]


def _read_digest(file: Path, stamp: tuple[int, ...], shown_name: str) -> str:
    """The digest is also cached on disk, so a file is read again only if its stamp changes."""
    prefix = f"{stamp} "
    entry = xxhash.xxh3_128_hexdigest(bytes(file))
    with suppress(OSError, ValueError):
        known = (cache_folder("digests") / entry).read_text()
        if known.startswith(prefix) and len(known) == len(prefix) + _DIGITS:
            return known.removeprefix(prefix)
    hasher = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as stream:
        for piece in with_byte_progress(
            iter(partial(stream.read, _READ_BYTES), b""), f"Reading {shown_name}", stamp[0]
        ):
            hasher.update(piece)
    digest = hasher.hexdigest()
    with suppress(OSError):
        (cache_folder("digests") / entry).write_text(prefix + digest)
    return digest
