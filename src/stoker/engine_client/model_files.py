"""Notices that a model's files have been replaced."""

from collections.abc import Hashable
from pathlib import Path

from stoker.models.formats.gguf.files import companion_on_disk
from stoker.models.hub.installed import weight_files

_OTHER_FILES = ("*config.json", "tokenizer.json", "tekken.json", "vocab.json")  # An engine reads these too.


class ModelFiles:
    """The files that an engine would read, as they were when this was made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamps = self._read_stamps()

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self._stamps.values())

    @property
    def stamp(self) -> Hashable:
        return frozenset(self._stamps.items())

    def changed(self) -> bool:
        """False while no file can be seen, since the same ones may come back."""
        stamps = self._read_stamps()
        return bool(stamps) and stamps != self._stamps

    def _read_stamps(self) -> dict[Path, tuple[int, int, int]]:
        try:
            files = [*weight_files(self._path), *(file for name in _OTHER_FILES for file in self._path.glob(name))]
            files += filter(None, [companion_on_disk(self._path, "mmproj") if self._path.suffix == ".gguf" else None])
            statuses = {file: file.stat() for file in files}
        except OSError:
            return {}
        return {file: (status.st_ino, status.st_size, status.st_mtime_ns) for file, status in statuses.items()}
