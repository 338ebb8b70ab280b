"""Lists the complete models on disk, without using the network."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.errors import ModelError
from stoker.models.formats import ollama_files, onnx_files
from stoker.models.formats.gguf import files as gguf_files
from stoker.models.formats.lora_files import is_adapter
from stoker.models.hub.lm_studio import lm_studio_models
from stoker.models.hub.names import HubName
from stoker.models.hub.ollama import ollama_models
from stoker.models.hub.repository import cache_root, files_in, find_cached

_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


class Installed(NamedTuple):
    name: str  # as a MODEL argument
    path: Path
    format: str
    size: int
    owner: str = ""  # the program that holds it, unless it is in the Hugging Face cache


def installed_models() -> list[Installed]:
    """Returns them sorted by name. Other programs share the cache, so some may not be language models."""
    found: dict[str, Installed] = {}
    stores = {"": _cached_models(), "Ollama": ollama_models(), "LM Studio": lm_studio_models()}
    for owner, models in stores.items():
        for name, path in models.items():
            with suppress(ModelError, OSError):
                if (files := weight_files(path)) and files[0].exists():
                    format = "onnx" if ".onnx" in files[0].name else files[0].suffix.removeprefix(".") or "gguf"
                    format = "lora" if is_adapter(path) else format
                    found.setdefault(name, Installed(name, path, format, stored_size(path), owner))
    return sorted(found.values())


def _cached_models() -> dict[str, Path]:
    names: dict[Path, str] = {}  # A model may have several.
    for folder in cache_root().glob("models--*--*"):
        for name in _names(folder):
            with suppress(ModelError, OSError):
                if path := find_cached(*name):
                    names.setdefault(path, str(name))
    return {name: path for path, name in names.items()}


def weight_files(path: Path) -> list[Path]:
    if ollama_files.is_manifest(path):
        with suppress(ModelError):  # Opening the model reports it.
            return ollama_files.read_layers(path).get("model", [])
        return []
    if path.suffix == ".onnx" and path.is_file():
        return list(onnx_files.with_data(path))
    if not path.is_dir():
        whole = _PART.sub("", path.name)
        if whole == path.name:
            return [path]
        return sorted(file for file in path.parent.iterdir() if _PART.subn("", file.name) == (whole, 1))
    # Repositories often hold the same weights in several forms, so the narrowest pattern wins.
    forms = (sorted(path.glob(pattern)) for pattern in ("model*.safetensors", "*.safetensors", "*.onnx*", "*/*.onnx*"))
    return next(filter(None, forms), [])


def stored_size(path: Path) -> int:
    return sum(file.stat().st_size for file in weight_files(path) if file.exists())


def _names(folder: Path) -> Iterator[HubName]:
    """Yields the names that a repository's cache may answer to, the best first."""
    repository = folder.name.removeprefix("models--").replace("--", "/", 1)
    listings = [files_in(snapshot) for snapshot in folder.glob("snapshots/*")]
    quants = dict.fromkeys(variant for files in listings for variant in gguf_files.variants(files))
    exports = dict.fromkeys(variant for files in listings for variant in onnx_files.variants(files))
    for revision in (None, *sorted(files_in(folder / "refs") - {"main"})):
        yield from (HubName(repository, variant, revision) for variant in (*quants, None, *exports))
