"""Selects a model's files in a Hugging Face repository, and finds them in the local cache."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from stoker.models.formats import onnx_files
from stoker.models.formats.gguf import files as gguf_files
from stoker.models.formats.lora_files import PEFT_WEIGHTS, is_peft_adapter
from stoker.models.formats.safetensors_files import candidate_weight_sets

TOKENIZERS = ("tokenizer.json", "tekken.json")  # the first that a repository has is used
COMMIT = re.compile(r"[0-9a-f]{40}")


def cache_root() -> Path:
    # Follows the documented layout, because importing huggingface_hub would slow start-up.
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def find_cached(repository: str, variant: str | None, revision: str | None = None) -> Path | None:
    """Returns the model's folder, or the GGUF file or ONNX export that `variant` names, if it is complete."""
    found = (_find_in(snapshot, variant) for snapshot in snapshots(repository_folder(repository), revision))
    return next(filter(None, found), None)


def snapshots(root: Path, revision: str | None) -> list[Path]:
    """Returns the snapshots that may hold a revision's files, best first. `root` is a repository's cache."""
    try:
        if revision:
            commit = revision if COMMIT.fullmatch(revision) else (root / "refs" / revision).read_text().strip()
            return [root / "snapshots" / commit]
        main = (root / "refs" / "main").read_text().strip()
        branches = {ref.read_text().strip() for ref in (root / "refs").rglob("*") if ref.is_file()}
        # Downloading any file updates `main`, so the model may be complete only in an earlier revision.
        earlier = [snapshot for snapshot in root.glob("snapshots/*") if snapshot.name not in branches]
        return [root / "snapshots" / main, *sorted(earlier, key=os.path.getmtime, reverse=True)]
    except (OSError, ValueError):
        return []


def files_in(folder: Path) -> set[str]:
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def _find_in(snapshot: Path, variant: str | None) -> Path | None:
    files = files_in(snapshot)
    if not variant:
        if is_complete_folder(snapshot, files) or (is_peft_adapter(files) and PEFT_WEIGHTS in files):
            return snapshot
        if not (record := default_variant_file(snapshot)).is_file():
            return None
        variant = record.read_text("utf-8")
    if parts := gguf_files.choose(files, variant):
        return snapshot / parts[0]
    export = onnx_files.choose(files, variant)
    return snapshot / export if export else None


def is_complete_folder(folder: Path, files: set[str]) -> bool:
    """Whether the folder's `files` make a complete model."""
    has_settings = "config.json" in files and not files.isdisjoint(TOKENIZERS)
    return has_settings and files >= {*candidate_weight_sets(folder, files)[0], *module_files(folder, "Dense")}


def default_variant_file(snapshot: Path) -> Path:
    """This file records which GGUF file or ONNX export the bare id means, since a partial cache cannot show that."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / "stoker-default-variant"


def module_files(folder: Path, kind: str = "") -> list[str]:
    """Returns the files that the sentence-transformers modules of this kind, or of any, may have in subfolders."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):  # Loading reports it.
        modules = json.loads((folder / "modules.json").read_bytes())
        paths = [module["path"] for module in modules if module.get("path") and module["type"].endswith(kind)]
        return [f"{path}/{name}" for path in paths for name in ("config.json", "model.safetensors")]
    return []
