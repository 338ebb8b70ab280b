"""Deletes a model from the Hugging Face cache, keeping the files that other models use."""

import dataclasses
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.errors import ModelError
from stoker.models.formats.gguf.files import companion_on_disk
from stoker.models.hub.installed import Installed, installed_models, weight_files
from stoker.models.hub.locate import find_on_disk
from stoker.models.hub.names import HubName, parse_hub_name
from stoker.models.hub.ollama import ollama_models
from stoker.models.hub.repository import (
    cache_root,
    cached_copies,
    owner_of,
    partial_files,
    repository_folder,
    snapshots,
    unfinished_record,
)
from stoker.models.weight_cache import remove_orphaned_packs

_SETTINGS = (".json", ".jinja")
_FILE_URL = re.compile(r"\.co/[^/]+/[^/]+(?:/blob/|/resolve/|.*show_file_info=)")


class NotOnDiskError(ModelError):
    """Nothing in the cache has this name."""


class Removal(NamedTuple):
    """What deleting one name would delete."""

    name: str
    folder: Path  # the repository's cache
    files: set[Path]  # the snapshots' links, and Stoker's records
    blobs: set[Path]
    whole: bool  # If True, all of `folder` goes.

    def deletes(self, model: Path) -> bool:
        """Whether the weights of a model or an adapter are among the files."""
        if not model.is_relative_to(self.folder):
            return False
        with suppress(OSError):  # Its folder may be gone already.
            return self.whole or not self.files.isdisjoint(weight_files(model))
        return False

    def execute(self) -> int:
        """Returns the bytes deleted, packed weights included."""
        before = _size(self.folder)
        try:
            if self.whole:
                _delete(repos={self.folder})
            else:
                for file in self.files:
                    file.unlink(missing_ok=True)
                _delete(blobs=self.blobs)
        except OSError as error:
            raise ModelError(f"{self.name} cannot be removed: {error.filename}: {error.strerror}") from None
        if self.whole and self.folder.exists():  # the library only logs why
            raise ModelError(f"{self.name} cannot be removed: check the permissions of {self.folder}")
        return before - _size(self.folder) + remove_orphaned_packs()


def plan_removal(name: str) -> Removal:
    """A name covers its model, that model's earlier revisions, and its unfinished download. It deletes nothing yet."""
    path, hub_name = find_on_disk(name), parse_hub_name(name)
    if path and not (hub_name and path.is_relative_to(repository_folder(hub_name.repository))):
        raise ModelError(_explain_owner(name, path))
    if not hub_name or not (folder := repository_folder(hub_name.repository)).is_dir():
        raise NotOnDiskError(f"{name} is not in the Hugging Face cache; stoker list shows what is")
    is_bare = not (hub_name.variant or hub_name.revision)
    models = [model for model in installed_models() if model.path.is_relative_to(folder)]
    _check_meant(name, hub_name, next((model.name for model in models if model.path == path), ""))
    others = [model for model in models if model.path != path]
    links = {file for file in folder.glob("snapshots/**/*") if not file.is_dir()}
    unfinished = _unfinished_blobs(hub_name) - set(map(_blob, links))
    if not (path or unfinished) and (others or not is_bare):
        advice = f"name one of {', '.join(model.name for model in others)}" if others else f"name {hub_name.repository}"
        raise NotOnDiskError(f"{name} is not on disk; {advice}")

    unwanted = links & _unshared_files(path, hub_name, others) if path else set()
    # Removing one quantization must not delete unlisted files that other programs have fetched.
    rest = (links - unwanted) | (set(folder.glob("blobs/*.incomplete")) - unfinished)
    whole = not others and (is_bare or all(file.suffix in _SETTINGS for file in rest))
    blobs = set(map(_blob, unwanted)) - set(map(_blob, links - unwanted))
    blobs = {blob for blob in blobs | unfinished if blob.parent == folder / "blobs"}
    return Removal(name, folder, unwanted | {unfinished_record(hub_name)}, blobs, whole)


def _unfinished_blobs(name: HubName) -> set[Path]:
    with suppress(OSError, ValueError):
        folder = repository_folder(name.repository) / "blobs"
        blobs = [folder / line.partition(" ")[0] for line in unfinished_record(name).read_text("utf-8").splitlines()]
        return {file for blob in blobs for file in (blob, *partial_files(blob)) if file.exists()}
    return set()


def _explain_owner(name: str, path: Path) -> str:
    if owner_of(path) == "Ollama":
        listed = next(listed for listed, manifest in ollama_models().items() if manifest == path)
        return f"{name} belongs to Ollama, and Stoker only reads it; delete it on Ollama's server: ollama rm {listed}"
    return f"{name} belongs to LM Studio, and Stoker only reads it; delete it there: it is {path}"


def _check_meant(name: str, hub_name: HubName, listed: str) -> None:
    """Some names are good enough to run a model, but would delete more than they say."""
    if not hub_name.variant and _FILE_URL.search(name):
        raise ModelError(f"{name} is one file; to delete its whole model, name {hub_name}")
    if (listed_name := parse_hub_name(listed)) and listed_name.revision != hub_name.revision:
        raise ModelError(f"{name} is the same copy as {listed}; to delete it, name that")


def _unshared_files(model: Path, name: HubName, others: list[Installed]) -> set[Path]:
    """Returns the model's files in each snapshot of its revision, without the companions that other models use."""
    folder = repository_folder(name.repository)
    copies = cached_copies(*name)  # An earlier revision may have divided the weights differently.
    own = {_name_in(folder, file) for copy in copies for file in (*weight_files(copy), *_companions(copy))}
    files = {snapshot.joinpath(*parts) for snapshot in snapshots(folder, name.revision) for parts in own}
    used = {file for other in others for file in (*weight_files(other.path), *_companions(other.path))}
    return files - (used - set(weight_files(model)))  # A head is a companion, but it can also be named.


def _companions(model: Path) -> list[Path]:
    if model.suffix != ".gguf":
        return []
    return list(filter(None, (companion_on_disk(model, "mmproj"), companion_on_disk(model, "mtp"))))


def _delete(repos: set[Path] | None = None, blobs: set[Path] | None = None) -> None:
    """Uses huggingface_hub, whose newer versions share blobs between repositories."""
    from huggingface_hub import scan_cache_dir

    empty = scan_cache_dir(cache_root()).delete_revisions()
    dataclasses.replace(empty, repos=frozenset(repos or ()), blobs=frozenset(blobs or ())).execute()


def _name_in(folder: Path, file: Path) -> tuple[str, ...]:
    return file.relative_to(folder / "snapshots").parts[1:]


def _blob(file: Path) -> Path:
    return Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else file


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in {file.resolve() for file in folder.rglob("*") if file.is_file()})
