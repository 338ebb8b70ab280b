"""Finds the models in LM Studio's folder, which holds each as PUBLISHER/REPOSITORY. Nothing here writes to it."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import FileName, read_json_as
from stoker.models.formats.gguf import files as gguf_files
from stoker.models.hub.names import HubName, parse_file_name, parse_hub_name
from stoker.models.hub.repository import files_in, is_complete_folder

log = logging.getLogger(__name__)

_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")
_KEY = re.compile(r"(?P<key>[\w.-]+)(?:@(?P<variant>\w+))?", re.ASCII)


class _Settings(msgspec.Struct, rename="camel"):
    downloads_folder: FileName | None = None


def lm_studio_models() -> dict[str, Path]:
    """Names each model as it is named on Hugging Face, from where LM Studio took it."""
    found = {}
    for repository, folder in _repositories():
        files = _files(folder)
        if _holds_safetensors(folder, files):
            found[repository] = folder
        found |= {f"{repository}:{variant}": folder / file for variant, file in gguf_files.variants(files).items()}
    return found


def find_in_lm_studio(name: str) -> Path | None:
    """Also takes LM Studio's own spellings: `org/name/FILE.gguf`, and a key such as `qwen3-8b` or `qwen3-8b@q8_0`."""
    key = _KEY.fullmatch(name)
    wanted = HubName(key["key"], key["variant"]) if key else parse_hub_name(name) or parse_file_name(name)
    if not wanted or wanted.revision:  # LM Studio does not record which revision it has.
        return None
    for repository, folder in _repositories():
        if wanted.repository.lower() == (_key(folder) if key else repository.lower()):
            files = _files(folder)
            if not wanted.variant and _holds_safetensors(folder, files):
                return folder
            if parts := gguf_files.choose(files, wanted.variant):
                return folder / parts[0]
    return None


def _key(folder: Path) -> str:
    return folder.name.lower().removesuffix("-gguf")


def _files(folder: Path) -> set[str]:
    try:
        return files_in(folder)
    except OSError:
        return set()


def _holds_safetensors(folder: Path, files: set[str]) -> bool:
    try:
        return is_complete_folder(folder, files)
    except ModelError:
        return False


def _repositories() -> Iterator[tuple[str, Path]]:
    with suppress(OSError, RuntimeError, ValueError):
        for folder in sorted(models_folder().glob("*/*")):
            if folder.is_dir():
                yield f"{folder.parent.name}/{folder.name}", folder


def models_folder() -> Path:
    homes = list(_HOMES)
    with suppress(OSError, ValueError):
        homes.insert(0, Path("~/.lmstudio-home-pointer").expanduser().read_text("utf-8-sig").strip().strip('"'))
    paths = [Path(home).expanduser().absolute() for home in homes if home]
    home = next((path for path in paths if path.is_dir()), paths[0])
    try:
        if chosen := read_json_as(home / "settings.json", _Settings).downloads_folder:
            folder = Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111  # Path raises for an unknown user.
            if not folder.is_dir():
                _warn_once(f"{home / 'settings.json'} puts LM Studio's models in {folder}, which is not a folder")
            return folder
    except ModelError as error:
        _warn_once(f"{error}; looking for LM Studio's models in {home / 'models'} instead")
    return home / "models"


@cache
def _warn_once(message: str) -> None:
    """One command may look for models several times, and a server does so for as long as it runs."""
    log.warning("%s", message)
