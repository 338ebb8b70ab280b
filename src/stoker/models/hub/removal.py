"""Deletes a model from the Hugging Face cache, keeping the files that other models use."""

import dataclasses
import os
from pathlib import Path

from stoker.errors import ModelError
from stoker.models.formats import ollama_files
from stoker.models.formats.gguf.files import companion_on_disk
from stoker.models.hub.installed import Installed, installed_models, weight_files
from stoker.models.hub.locate import find_on_disk
from stoker.models.hub.names import parse_hub_name
from stoker.models.hub.ollama import ollama_models
from stoker.models.hub.repository import cache_root, repository_folder
from stoker.models.weight_cache import remove_orphaned_packs

_SETTINGS = (".json", ".jinja")


def remove_model(name: str) -> int:
    """Returns the bytes deleted, packed weights included. A bare id also deletes an unfinished download."""
    path = find_on_disk(name)
    if path and not path.is_relative_to(cache_root()):
        raise ModelError(_explain_owner(name, path))
    hub_name = parse_hub_name(name)
    if not hub_name or not (folder := repository_folder(hub_name.repository)).is_dir():
        raise ModelError(f"{name} is not in the Hugging Face cache; stoker list shows what is")
    is_bare = not (hub_name.variant or hub_name.revision)
    others = [model for model in installed_models() if model.path.is_relative_to(folder) and model.path != path]
    if not path and (others or not is_bare):
        advice = f"name one of {', '.join(model.name for model in others)}" if others else f"name {hub_name.repository}"
        raise ModelError(f"{name} is not on disk; {advice}")

    links = {file for file in folder.glob("snapshots/**/*") if not file.is_dir()}
    own = {_name_in(folder, file) for file in _own_files(path)} if path else set()
    unwanted = {file for file in links if _name_in(folder, file) in own} - _used_by(others)  # in every revision
    # Removing one quantization must not delete unlisted files that other programs have fetched.
    whole = not others and (is_bare or all(file.suffix in _SETTINGS for file in links - unwanted))
    before = _size(folder)
    try:
        if whole:
            _delete(repos={folder})
        else:
            blobs = set(map(_blob, unwanted)) - set(map(_blob, links - unwanted))
            for file in unwanted:
                file.unlink()
            _delete(blobs={blob for blob in blobs if blob.parent == folder / "blobs"})
    except OSError as error:
        raise ModelError(f"{name} cannot be removed: {error.filename}: {error.strerror}") from None
    if whole and folder.exists():  # the library only logs why
        raise ModelError(f"{name} cannot be removed: check the permissions of {folder}")
    return before - _size(folder) + remove_orphaned_packs()


def _explain_owner(name: str, path: Path) -> str:
    if ollama_files.is_manifest(path):
        listed = next(listed for listed, manifest in ollama_models().items() if manifest == path)
        return f"{name} belongs to Ollama, and Stoker only reads it; to delete it, run: ollama rm {listed}"
    return f"{name} belongs to LM Studio, and Stoker only reads it; delete it there: it is {path}"


def _own_files(model: Path) -> list[Path]:
    companions = [companion_on_disk(model, "mmproj"), companion_on_disk(model, "mtp")] * (model.suffix == ".gguf")
    return [*weight_files(model), *filter(None, companions)]


def _used_by(models: list[Installed]) -> set[Path]:
    return {file for model in models for file in _own_files(model.path)}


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
