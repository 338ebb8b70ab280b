"""Finds the models in Ollama's store. Nothing here writes to it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_REGISTRY, _LIBRARY = "registry.ollama.ai", "library"
# The Linux service has a home of its own: that of the install script, then those of distributions' packages.
_DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama", "/var/lib/ollama/models")


def ollama_models() -> dict[str, Path]:
    """Maps each model's name, as `ollama list` shows it, to its manifest."""
    found: dict[str, Path] = {}
    for manifest in _manifests():
        *parts, tag = manifest.parts[-4:]
        found.setdefault(_short_name("/".join(parts), tag), manifest)
    return found


def find_in_ollama(name: str) -> tuple[str, Path] | None:
    """Returns the listed name and the manifest. As in Ollama, case is ignored, and the default tag is `latest`."""
    model, _, tag = name.rpartition(":") if ":" in name.rpartition("/")[2] else (name, "", "latest")
    wanted = _short_name(model.lower().removeprefix("https://"), tag.lower())
    return next(((listed, path) for listed, path in ollama_models().items() if listed.lower() == wanted), None)


def _short_name(model: str, tag: str) -> str:
    return f"{model.removeprefix(f'{_REGISTRY}/').removeprefix('ollama.com/').removeprefix(f'{_LIBRARY}/')}:{tag}"


def stores() -> list[Path]:
    """Returns the folders in which Ollama may keep its models, whether or not they exist."""
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    # Path.expanduser would raise for an unknown user.
    return [Path(os.path.expanduser(one)).absolute() for one in ([chosen] if chosen else _DEFAULT_STORES)]  # noqa: PTH111


def _manifests() -> Iterator[Path]:
    for store in stores():
        with suppress(OSError):  # It may belong to another user.
            files = (store / "manifests").glob("*/*/*/*")
            yield from sorted(file for file in files if file.is_file() and not file.name.startswith("."))
