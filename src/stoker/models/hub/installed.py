"""Lists the complete models in the Hugging Face cache, without using the network."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.errors import ModelError
from stoker.models.formats import onnx_files
from stoker.models.hub.repository import cache_root, find_cached, gguf_quants

_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


class Installed(NamedTuple):
    name: str  # as a MODEL argument
    path: Path
    format: str
    size: int


def installed_models() -> list[Installed]:
    """Returns them sorted by name. Other programs share the cache, so some may not be language models."""
    found = []
    for folder in cache_root().glob("models--*--*"):
        repository = folder.name.removeprefix("models--").replace("--", "/", 1)
        for variant in _variants(folder):
            with suppress(ModelError, OSError):
                path = find_cached(repository, variant)
                if path and (files := weight_files(path)):
                    name = f"{repository}:{variant}" if variant else repository
                    format = "onnx" if ".onnx" in files[0].name else files[0].suffix.removeprefix(".")
                    found.append(Installed(name, path, format, stored_size(path)))
    return sorted({model.path: model for model in reversed(found)}.values())  # an export may have two names


def weight_files(path: Path) -> list[Path]:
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


def _variants(folder: Path) -> list[str | None]:
    variants: list[str | None] = [None]
    for snapshot in folder.glob("snapshots/*"):
        files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]
        variants += [*map(str.upper, gguf_quants(files)), *onnx_files.variants(files)]
    return variants
