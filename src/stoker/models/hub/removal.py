"""Deletes a model from the Hugging Face cache, keeping the files that other models use."""

import dataclasses
import os
from pathlib import Path

from stoker.errors import ModelError
from stoker.models.hub.installed import installed_models, weight_files
from stoker.models.hub.locate import HUB_ID
from stoker.models.hub.repository import cache_root, find_cached, repository_folder
from stoker.models.weight_cache import remove_orphaned_packs

_SETTINGS = (".json", ".jinja")


def remove_model(name: str) -> int:
    """Returns the bytes deleted, packed weights included. A bare id also deletes an unfinished download."""
    hub_id = HUB_ID.fullmatch(name)
    if not hub_id or not (folder := repository_folder(hub_id["repository"])).is_dir():
        raise ModelError(f"{name} is not in the Hugging Face cache; stoker list shows what is")
    path = find_cached(hub_id["repository"], hub_id["quant"])
    others = [model for model in installed_models() if model.path.is_relative_to(folder) and model.path != path]
    if not path and (others or hub_id["quant"]):
        advice = f"name one of {', '.join(model.name for model in others)}" if others else "remove it without the colon"
        raise ModelError(f"{name} is not on disk; {advice}")

    links = {file for file in folder.glob("snapshots/**/*") if not file.is_dir()}
    own = {_name_in(folder, file) for file in weight_files(path)} if path else set()
    unwanted = {file for file in links if _name_in(folder, file) in own}  # in every revision
    # Removing one quantization must not delete unlisted files that other programs have fetched.
    whole = not others and (not hub_id["quant"] or all(file.suffix in _SETTINGS for file in links - unwanted))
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
