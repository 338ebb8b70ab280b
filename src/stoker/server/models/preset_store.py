"""Stores each preset as a JSON file. Nothing is cached and a write is one rename, so servers can share the folder."""

import json
import logging
import os
import re
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Final, Literal
from urllib.parse import quote

import msgspec

from stoker import system
from stoker.checks import checked, require, require_known
from stoker.errors import EngineError, RequestError
from stoker.generation.preset import PRESET_FIELDS, Preset
from stoker.generation.request.types import check_sampling
from stoker.home import data_path, make_private

log = logging.getLogger(__name__)

FORMAT_VERSION: Final = 1
_MAX_NAME_LENGTH = 128
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*){0,2}(:\w[\w.-]*)?", re.ASCII)  # Ollama's clients take only such names.


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    name: str
    base: str
    system: str = ""
    sampling: dict[str, Any] = {}


def preset_key(name: str) -> str:
    """Returns the same text for all spellings of a name. As in Ollama, case and the tag `latest` are ignored."""
    return name.lower().removesuffix(":latest")


def check_preset_name(name: str, param: str) -> str:
    """Returns the name without its default tag."""
    rule = f"has up to {_MAX_NAME_LENGTH} ASCII letters, digits, '.', '-' and '_', as in name, name:tag or org/name"
    require(_is_valid(name), param, f"must be a name that {rule}")
    return name[: len(preset_key(name))]


def read_preset(name: str) -> Preset | None:
    """Raises if its file is damaged, or is of a newer format."""
    return _read(file) if _is_valid(name) and os.path.lexists(file := _file(name)) else None


def list_presets() -> list[Preset]:
    """Skips a file that cannot be used, and logs it once."""
    presets = []
    with suppress(OSError):  # A server also runs without a usable home.
        for file in sorted(data_path("presets").glob("preset-*.json")):
            try:
                presets.append(_read(file))
            except RequestError as error:
                _warn_once(str(error))
    return list(filter(None, presets))


def was_deleted(name: str) -> bool:
    return _is_valid(name) and os.path.lexists(_file(name).with_suffix(".deleted"))


def write_preset(preset: Preset) -> None:
    read_preset(preset.name)  # This raises for a file that must not be replaced.
    stored = _Stored(FORMAT_VERSION, preset.name, preset.base, preset.system, dict(sorted(preset.sampling.items())))
    file = _file(preset.name)
    partial = file.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        make_private(file.parent)
        with partial.open("xb") as stream:
            stream.write(msgspec.json.format(msgspec.json.encode(stored)) + b"\n")
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
        file.with_suffix(".deleted").unlink(missing_ok=True)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise EngineError(f"The preset cannot be stored in {file.parent}: {error.strerror}") from None


def delete_preset(name: str) -> bool:
    """Leaves an empty file, from which every server knows that the name must select no other model."""
    if not read_preset(name):
        return False
    file = _file(name)
    try:
        file.with_suffix(".deleted").touch()
        with suppress(FileNotFoundError):  # Another server may have deleted it too.
            system.delete(file)
    except OSError as error:
        raise EngineError(f"{file} cannot be deleted: {error.strerror}") from None
    return True


def _is_valid(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and bool(_NAME.fullmatch(name))


def _file(name: str) -> Path:
    """The prefix keeps a name such as `con` from being a device on Windows."""
    return data_path("presets") / f"preset-{quote(preset_key(name), safe='')}.json"


def _read(file: Path) -> Preset | None:
    try:
        with open(file, "rb", opener=system.open_for_reading) as stream:
            fields, modified = json.load(stream), os.fstat(stream.fileno()).st_mtime
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            problem = f"has format version {version}, and this Stoker reads version {FORMAT_VERSION}; upgrade Stoker"
        else:
            stored: _Stored = checked(fields, _Stored, "preset")
            require_known(stored.sampling, PRESET_FIELDS)
            require(_is_valid(stored.name) and _file(stored.name) == file, "name", "must match the file's name")
            return Preset(stored.name, stored.base, stored.system, dict(check_sampling(stored.sampling)), modified)
    except FileNotFoundError:
        return None
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (ValueError, RecursionError) as error:
        problem = f"is damaged ({error}); repair the file, or remove it"
    raise RequestError(f"The preset in {file} {problem}", param="model", code="conflict")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
