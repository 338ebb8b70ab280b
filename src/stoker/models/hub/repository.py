"""Selects a model's files in a Hugging Face repository, and finds them in the local cache."""

import glob
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.models.formats import ollama_files, onnx_files
from stoker.models.formats.gguf import files as gguf_files
from stoker.models.formats.lora_files import PEFT_WEIGHTS, is_peft_adapter
from stoker.models.formats.safetensors_files import candidate_weight_sets
from stoker.models.hub.names import HubName, plain_name

# A vocab.json is read only for Whisper, whose tokenizer is the one that also saves a normalizer.json.
_TOKENIZERS = (
    ["tokenizer.json"],
    ["tekken.json"],
    ["vocab.json", "merges.txt", "added_tokens.json", "normalizer.json"],
)
COMMIT = re.compile(r"[0-9a-f]{40}")
_UNFINISHED = ".no_exist/stoker-unfinished"


def cache_root() -> Path:
    # Follows the documented layout, because importing huggingface_hub would slow start-up.
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def free_disk(folder: Path) -> int:
    """Returns the free bytes on the disk of a folder, which a first download has yet to create."""
    existing = next(filter(os.path.exists, (folder, *folder.parents)), None)
    return shutil.disk_usage(existing).free if existing else 0


def find_cached(repository: str, variant: str | None, revision: str | None = None) -> Path | None:
    """Returns the model's folder, or the GGUF file or ONNX export that `variant` names, if it is complete."""
    return next(cached_copies(repository, variant, revision), None)


def cached_copies(repository: str, variant: str | None, revision: str | None = None) -> Iterator[Path]:
    """Yields the model in each snapshot that holds it, best first."""
    best_first = snapshots(repository_folder(repository), revision)
    return filter(None, (_find_in(one, variant, best_first[index + 1 :]) for index, one in enumerate(best_first)))


def commit_of(model: Path) -> str:
    """Takes a path inside a snapshot."""
    return model.relative_to(cache_root()).parts[2]


def owner_of(model: Path) -> str:
    """Returns the program that holds a model which was found by name, or "" if it is in the Hugging Face cache."""
    if model.is_relative_to(cache_root()) and model.relative_to(cache_root()).parts[1:2] == ("snapshots",):
        return ""
    return "Ollama" if ollama_files.is_manifest(model) else "LM Studio"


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


def _find_in(snapshot: Path, variant: str | None, earlier: list[Path]) -> Path | None:
    files = files_in(snapshot)
    if not variant:
        if is_complete_folder(snapshot, files) or (is_peft_adapter(files) and PEFT_WEIGHTS in files):
            return snapshot
        # An update that named the variant has not recorded it, and must move the bare id too.
        if not (record := next(filter(Path.is_file, map(default_variant_file, [snapshot, *earlier])), None)):
            return None
        variant = record.read_text("utf-8")
    if parts := gguf_files.choose(files, variant):
        return snapshot / parts[0]
    export = onnx_files.choose(files, variant)
    return snapshot / export if export else None


def tokenizer_files(files: set[str]) -> list[str]:
    """Returns those of a folder's `files` that its tokenizer is read from. There are none if it has no tokenizer."""
    return next((names for names in _TOKENIZERS if files.issuperset(names)), [])


def is_complete_folder(folder: Path, files: set[str]) -> bool:
    """Whether the folder's `files` make a complete model."""
    has_settings = "config.json" in files and bool(tokenizer_files(files))
    return has_settings and files >= {*candidate_weight_sets(folder, files)[0], *module_files(folder, "Dense")}


def default_variant_file(snapshot: Path) -> Path:
    """This file records which GGUF file or ONNX export the bare id means, since a partial cache cannot show that."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / "stoker-default-variant"


def unfinished_record(name: HubName) -> Path:
    """Until a download is complete, this file has a line for each of its large files: ETag, size, commit and name."""
    key = hashlib.sha256(plain_name(str(name)).encode(errors="replace")).hexdigest()
    return repository_folder(name.repository) / _UNFINISHED / key


def unfinished_records() -> Iterator[Path]:
    return cache_root().glob(f"models--*/{_UNFINISHED}/*")


def partial_files(blob: Path) -> list[Path]:
    """Returns the files into which Stoker and huggingface_hub download a blob."""
    return list(blob.parent.glob(f"{glob.escape(blob.name)}*.incomplete"))


def module_files(folder: Path, kind: str = "") -> list[str]:
    """Returns the files that the sentence-transformers modules of this kind, or of any, may have in subfolders."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):  # Loading reports it.
        modules = json.loads((folder / "modules.json").read_bytes())
        paths = [module["path"] for module in modules if module.get("path") and module["type"].endswith(kind)]
        return [f"{path}/{name}" for path in paths for name in ("config.json", "model.safetensors")]
    return []
