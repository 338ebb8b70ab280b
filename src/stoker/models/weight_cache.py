"""The cache of packed weights. A pack is written once, and mapped by every process that uses it."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from stoker.home import cache_folder
from stoker.options import format_size

log = logging.getLogger(__name__)


def ensure_pack(model: str, version: str, size: int, source: Path, write: Callable[[BinaryIO], None]) -> Path:
    """Returns the pack's file, calling `write` unless a complete one exists."""
    file = cache_folder("weights") / f"{model}-{version}.pack"
    if _has_size(file, size):
        return file
    from filelock import FileLock  # slow to import, and most starts find the pack

    with FileLock(file.with_name(f"{model}.lock")):
        if _has_size(file, size):
            return file
        file.with_name(f"{model}.source").write_bytes(os.fsencode(source.resolve()))
        for outdated in file.parent.glob(f"{model}-*"):
            outdated.unlink(missing_ok=True)
        remove_orphaned_packs()
        log.info("Packing the weights (%s), once, into %s", format_size(size), file.parent)
        partial = file.with_suffix(".partial")
        try:
            with partial.open("wb") as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            return partial.rename(file)
        finally:
            partial.unlink(missing_ok=True)


def remove_orphaned_packs() -> int:
    """Deletes the packs whose source file is gone, and returns the bytes freed."""
    folder = cache_folder("weights")
    freed = 0
    for record in [*folder.glob("*.source"), *folder.glob("*.lock")]:  # older releases put the path in the lock file
        with suppress(FileNotFoundError):  # another process may be deleting the same files
            source = record.read_bytes()
            if source.startswith(b"/") and not os.access(source, os.F_OK):
                for pack in folder.glob(f"{record.stem}-*.pack"):
                    freed += pack.stat().st_size
                    pack.unlink()
    return freed


def _has_size(file: Path, size: int) -> bool:
    return file.exists() and file.stat().st_size == size
