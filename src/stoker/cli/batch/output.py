"""The output of `stoker batch`, and the folder beside it that ties it to one job and one process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
from filelock import FileLock, Timeout

from stoker.batches.results import JOURNAL, Results, sync
from stoker.errors import StokerError

VERSION = 1  # It also covers the journal.
_ADVICE = "name another output, or delete it to start again"


class _Manifest(msgspec.Struct):
    version: int
    settings: dict[str, Any] = {}


class Output:
    """Settings are named as the user knows them, such as "input" and "--prompt"."""

    def __init__(self, path: Path) -> None:
        self._name = path
        self._path = path.resolve()  # Every name of one output must lead to one lock.
        self._folder = self._path.with_name(f"{self._path.name}.job")
        self._manifest = self._folder / "job.json"
        self._lock = FileLock(self._folder / "lock", blocking=False)

    def __enter__(self) -> Self:
        if self._name.exists() and not self._name.is_file():
            raise StokerError(f"{self._name} is not a regular file, so a job could not be resumed from it")
        if not self._path.parent.is_dir():
            raise StokerError(f"the folder {self._name.parent} does not exist")
        if self._has_results() and not self._manifest.exists():
            raise StokerError(f"{self._name} exists, and no {self._folder.name} says which job wrote it; {_ADVICE}")
        self._folder.mkdir(exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise StokerError(f"another stoker batch is writing {self._name}") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raises if the output has results that were made with other values of these settings."""
        if not self._has_results():
            return
        try:
            manifest = msgspec.json.decode(self._manifest.read_bytes(), type=_Manifest)
        except msgspec.DecodeError:
            raise StokerError(f"{self._manifest} is damaged, so {self._name} cannot be resumed; {_ADVICE}") from None
        if manifest.version != VERSION:
            raise StokerError(f"{self._name} was written by a newer release of Stoker; upgrade, or name another output")
        if changed := [name for name, value in settings.items() if manifest.settings.get(name) != value]:
            raise StokerError(f"{self._name} has the results of another {' and '.join(changed)}; {_ADVICE}")

    def open(self, settings: Mapping[str, Any], total: int, header: bytes) -> Results:
        self.check(settings)
        if not self._has_results():
            with self._manifest.open("wb") as file:
                file.write(msgspec.json.encode(_Manifest(VERSION, dict(settings))))
                sync(file)
            (self._folder / JOURNAL).unlink(missing_ok=True)
        elif not (self._folder / JOURNAL).exists():
            raise StokerError(f"{self._folder / JOURNAL} is missing, so {self._name} cannot be resumed; {_ADVICE}")
        with self._advising():
            return Results(self._path, self._folder, total, header)

    def finish(self, results: Results) -> None:
        with self._advising():
            results.sort_and_close()

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except StokerError as error:
            raise StokerError(f"{error}; {_ADVICE}") from None
        except PermissionError as error:  # Windows raises it for a file that another program has open.
            advice = "if another program has it open, close that and run the same command again"
            raise StokerError(f"{self._name} cannot be written ({error.strerror}); {advice}") from None

    def _has_results(self) -> bool:
        return self._path.exists() and self._path.stat().st_size > 0
