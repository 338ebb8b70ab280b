"""Notices that models on disk may have changed, at a fraction of the cost of listing them."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from stoker.models.hub.lm_studio import models_folder
from stoker.models.hub.ollama import stores
from stoker.models.hub.repository import cache_root

_MAX_DEPTH = 8  # Links can form a cycle.
_CLOCK_TICK_NS = 50_000_000  # Two changes that are closer than this may get the same time from the file system.
_SKIPPED = ("blobs", "datasets--", "spaces--")  # These can hold very many files, and no model's name depends on them.


class Watch:
    """The state of some folders, as it was when this was made. Make it before reading them."""

    def __init__(self, roots: Callable[[], Sequence[Path]]) -> None:
        self._find_roots = roots
        self._roots = roots()
        self._stamps: dict[str, tuple[int, int] | None] = {}
        began = time.time_ns()
        for root in self._roots:
            self._add(str(root), _MAX_DEPTH)
        recent = range(began - _CLOCK_TICK_NS, time.time_ns() + 1)
        self._too_recent = any(stamp and stamp[0] in recent for stamp in self._stamps.values())

    def changed(self) -> bool:
        if self._too_recent or self._find_roots() != self._roots:
            return True
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def _add(self, path: str, depth: int) -> None:
        """Links to files are left out: Hugging Face never changes a blob, and its folder shows a deletion."""
        self._stamps[path] = _stamp(path)
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_dir() and depth and not (entry.name.startswith(_SKIPPED) or entry.name == ".locks"):
                    self._add(entry.path, depth - 1)
                elif not entry.is_symlink() or entry.is_dir():
                    self._stamps[entry.path] = _stamp(entry.path)


def watch_stores() -> Watch:
    """Watches the Hugging Face cache, Ollama's store and LM Studio's folder."""

    def roots() -> list[Path]:
        folders = [cache_root(), *stores()]
        with suppress(OSError, RuntimeError, ValueError):  # As when listing its models.
            folders.append(models_folder())
        return folders

    return Watch(roots)


def watch_model(path: Path) -> Watch:
    """Watches a model's files or, in the Hugging Face cache, its whole repository."""
    root = cached_repository(path) or path
    return Watch(lambda: [root])


def cached_repository(path: Path) -> Path | None:
    """Returns the folder of the repository in the Hugging Face cache that holds `path`."""
    root = cache_root()
    return next((folder for folder in path.parents if folder.parent == root), None)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError:
        return None
    return max(status.st_mtime_ns, status.st_ctime_ns), status.st_size
