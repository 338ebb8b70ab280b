"""Resumable downloads into the Hugging Face cache.

huggingface_hub discards partial files, so large files are fetched here, and it then finds and links them.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from stoker.errors import ModelError
from stoker.models.hub.names import HubName
from stoker.models.hub.repository import (
    COMMIT,
    free_disk,
    partial_files,
    snapshots,
    unfinished_record,
    unfinished_records,
)
from stoker.options import format_size

CONNECTIONS = 8  # A large model has over a hundred shards.
_SMALL = (".json", ".jinja")
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the ETag of an LFS file


class DiskFullError(ModelError):
    """The cache's disk has no room for a download."""


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]


class HubFile(NamedTuple):
    name: str
    size: int
    etag: str
    commit: str
    folder: Path  # the repository's cache

    @property
    def blob(self) -> Path:
        return self.folder / "blobs" / self.etag

    @property
    def in_snapshot(self) -> Path:
        return self.folder / "snapshots" / self.commit / self.name

    @property
    def is_lfs(self) -> bool:
        return bool(_SHA256.fullmatch(self.etag))

    @property
    def is_resumable(self) -> bool:
        """Any other file is left to huggingface_hub."""
        return self.is_lfs and 0 < self.size <= constants.MAX_HTTP_DOWNLOAD_SIZE and not self.name.endswith(_SMALL)

    def exists(self) -> bool:
        return self.blob.exists() or self.in_snapshot.exists()

    def bytes_on_disk(self) -> int:
        """Also counts what another process has written."""
        with suppress(FileNotFoundError):  # It has just been completed.
            if sizes := [file.stat().st_size for file in partial_files(self.blob)]:
                return self.size if self.exists() else min(max(sizes), self.size)
        return self.size if self.exists() else 0

    def bytes_missing(self) -> int:
        return self.size - self.bytes_on_disk()


# If set, it is called with all of a model's files before any weights are downloaded.
download_watcher: ContextVar[Callable[[Sequence[HubFile]], None] | None] = ContextVar("download_watcher", default=None)


def download_files(model: HubName, names: Sequence[str], folder: Path, commit: str | None = None) -> Path:
    """Downloads in order, and returns the snapshot. `folder` is the repository's cache. Progress goes to stderr.

    All files come from one commit: `commit`, or else the one that the revision names now. No branch's ref moves.
    """
    repository = model.repository
    first = describe_file(repository, names[0], commit or model.revision, folder)
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        files = [first, *pool.map(lambda name: describe_file(repository, name, first.commit, folder), names[1:])]
    _check_free_disk(model, files, folder)
    if (watch := download_watcher.get()) and not all(name.endswith(_SMALL) for name in names):
        watch(files)
    # Large files are all fetched before any is linked, so that an interrupted download does not look complete.
    resumable = [file for file in files if file.is_resumable]
    with _recorded_as_running(model, files):
        for file in resumable:
            _fetch_blob(repository, file)
    snapshot = folder / "snapshots" / first.commit
    if not commit and model.revision == first.commit and snapshot not in snapshots(folder, None):
        _write_ref(folder, first.commit, first.commit)  # A snapshot that no ref names counts as an earlier `main`.
    # snapshot_download is avoided: it lists the files by commit, and some mirrors can list only `main`.
    for file in files:
        # Without links, as on most Windows machines, huggingface_hub would keep the blob and a copy of it.
        if file in resumable and not are_symlinks_supported(folder) and not file.in_snapshot.exists():
            file.in_snapshot.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # Another process has moved it.
                file.blob.replace(file.in_snapshot)
        hf_hub_download(repository, file.name, revision=first.commit, cache_dir=folder.parent, tqdm_class=_NoProgress)
    if not all((snapshot / name).exists() for name in names):
        raise ModelError(f"{repository} changed during the download; try again")
    return snapshot


def finish_download(model: HubName, snapshot: Path) -> None:
    """Points the model's revision at the snapshot. Until then, its name means the copy that it meant before."""
    folder, revision = snapshot.parent.parent, model.revision or "main"
    if not COMMIT.fullmatch(revision):
        before = snapshots(folder, revision)
        _write_ref(folder, revision, snapshot.name)
        if model.revision and before and before[0] != snapshot and before[0] in snapshots(folder, None)[1:]:
            _write_ref(folder, before[0].name, before[0].name)  # It must not pass for an earlier `main`.
    unfinished_record(model).unlink(missing_ok=True)


def describe_file(repository: str, name: str, revision: str | None, folder: Path) -> HubFile:
    found = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    if not COMMIT.fullmatch(found.commit_hash or ""):
        raise ConnectionError(f"the answer for {name} names no commit, so it is not from a Hugging Face Hub")
    file = HubFile(name, found.size or 0, found.etag or "", str(found.commit_hash), folder)
    if not Path(os.path.normpath(file.in_snapshot)).is_relative_to(os.path.normpath(folder / "snapshots")):
        raise ModelError(f"{name} lies outside the repository")
    return file


def _check_free_disk(model: HubName, files: Sequence[HubFile], folder: Path) -> None:
    needed = sum(file.bytes_missing() for file in files)
    others = {file.blob: file for file in _running_downloads() if all(file.blob != own.blob for own in files)}
    reserved = sum(file.bytes_missing() for file in others.values())
    free = free_disk(folder)
    if needed > max(free - reserved, 0):
        problem = f"{model} needs {format_size(needed)}, but {folder.parent} has {format_size(free)} free"
        raise DiskFullError(f"{problem}, and other downloads need {format_size(reserved)}" if reserved else problem)


def _recorded_as_running(model: HubName, files: Sequence[HubFile]) -> AbstractContextManager[object]:
    """The record lets the model's name delete its partial files. Its lock shows other processes that it is running."""
    if not (missing := [file for file in files if file.is_lfs and not file.exists()]):
        return nullcontext()
    (record := unfinished_record(model)).parent.mkdir(parents=True, exist_ok=True)
    with record.open("a", encoding="utf-8") as stream:
        stream.writelines(f"{file.etag} {file.size} {file.commit} {file.name}\n" for file in missing)
    return _lock(missing[0].folder, record.name)


def _running_downloads() -> Iterator[HubFile]:
    """Yields the files that any of Stoker's processes is downloading, or will download next."""
    for record in unfinished_records():
        folder = record.parents[2]
        with suppress(OSError, ValueError):  # It has just ended, or is another user's.
            try:
                with _lock(folder, record.name).acquire(blocking=False):
                    continue  # It was interrupted.
            except Timeout:
                lines = (line.split(" ", 3) for line in record.read_text("utf-8").splitlines())
                yield from (HubFile(name, int(size), etag, commit, folder) for etag, size, commit, name in lines)


def _lock(folder: Path, name: str) -> BaseFileLock:
    """For a blob's name, this is huggingface_hub's own lock."""
    return FileLock(folder.parent / ".locks" / folder.name / f"{name}.lock")


def _write_ref(folder: Path, revision: str, commit: str) -> None:
    ref = folder / "refs" / revision
    ref.parent.mkdir(parents=True, exist_ok=True)
    # Readers must see a whole ref, and nothing else among the refs.
    (written := folder / f"ref.{os.urandom(4).hex()}.tmp").write_text(commit, "utf-8")
    written.replace(ref)


def _fetch_blob(repository: str, file: HubFile) -> None:
    if file.exists():
        return
    file.blob.parent.mkdir(parents=True, exist_ok=True)
    with _lock(file.folder, file.etag):
        if file.exists():  # Another process has downloaded it.
            return
        partial = file.blob.with_suffix(".stoker.incomplete")
        with partial.open("a+b") as stream:
            if (done := stream.tell()) < file.size:
                url, headers = hf_hub_url(repository, file.name, revision=file.commit), build_hf_headers()
                http_get(
                    url,
                    stream,
                    resume_size=done,
                    headers=headers,
                    expected_size=file.size,
                    displayed_filename=file.name,
                )
            stream.seek(0)
            is_intact = hashlib.file_digest(stream, "sha256").hexdigest() == file.etag
        if not is_intact:
            partial.unlink()
            raise ModelError(f"{file.name} of {repository} arrived damaged, and was discarded; try again")
        partial.replace(file.blob)
