"""Reads an Ollama manifest, which lists a model's files as layers."""

import re
from pathlib import Path

import msgspec

from stoker.errors import ModelError

_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MAX_BYTES = 1 << 22


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


def is_manifest(path: Path) -> bool:
    """A manifest lies at STORE/manifests/HOST/NAMESPACE/MODEL/TAG."""
    return path.parts[-5:-4] == ("manifests",) and (path.parents[4] / "blobs").is_dir() and path.is_file()


def read_layers(manifest: Path) -> dict[str, list[Path]]:
    """Maps each kind of layer, such as "model" or "system", to its files."""
    with manifest.open("rb") as stream:
        try:
            layers = msgspec.json.decode(stream.read(_MAX_BYTES), type=_Manifest).layers
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{manifest} is not a valid Ollama manifest: {error}") from None
    found: dict[str, list[Path]] = {}
    for layer in layers or ():
        if not (digest := _DIGEST.fullmatch(layer.digest)):
            raise ModelError(f"{manifest} is not a valid Ollama manifest: {layer.digest!r} is no digest")
        blob = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}"
        found.setdefault(layer.media_type.removeprefix(_MEDIA_TYPE), []).append(blob)
    return found
