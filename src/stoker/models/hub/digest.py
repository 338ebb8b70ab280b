"""A digest of a model's weights, by which a frontend recognises an engine's copy under another name."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import xxhash

from stoker.home import cache_folder

_DIGITS = 32


def weights_digest(files: Iterable[Path]) -> str:
    """Returns an empty string if there are no files."""
    digests = "".join(sorted(map(_file_digest, files)))
    return digests and xxhash.xxh3_128_hexdigest(digests.encode())


def _file_digest(file: Path) -> str:
    """The digest is cached, so a file is read again only if it changes."""
    status = file.stat()
    stamp = repr((file.resolve(), status.st_size, status.st_mtime_ns, status.st_ino))
    entry = xxhash.xxh3_128_hexdigest(stamp.encode())
    with suppress(OSError, ValueError):
        if len(known := (cache_folder("digests") / entry).read_text()) == _DIGITS:
            return known
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, cast(Any, xxhash.xxh3_128)).hexdigest()
    with suppress(OSError):
        (cache_folder("digests") / entry).write_text(digest)
    return str(digest)
