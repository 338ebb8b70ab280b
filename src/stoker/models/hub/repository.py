"""Selects a model's files in a Hugging Face repository, either in the local cache or on the Hub."""

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from stoker.errors import ModelError
from stoker.models.formats import onnx_files

_INDEX = "model.safetensors.index.json"
_REQUIRED = ("config.json", "tokenizer.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_POOLING = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json")
_IMAGES = ("preprocessor_config.json", "processor_config.json")
_SETTINGS = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_OPTIONAL = (*_SETTINGS, *_TEMPLATES, *_POOLING, *_IMAGES)
_OTHER_WEIGHTS = (".safetensors", ".gguf", ".pt", ".pth")
_PART = r"(?:-\d{5}-of-(?P<count>\d{5}))?\.gguf"


class UnknownModelError(ModelError):
    """No repository has this name."""


def cache_root() -> Path:
    # Follows the documented layout, because importing huggingface_hub would slow start-up.
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def find_cached(repository: str, quant: str | None) -> Path | None:
    """Returns the model's folder, or the GGUF file or ONNX export that `quant` names, if it is complete."""
    root = repository_folder(repository)
    try:
        main = (root / "refs" / "main").read_text().strip()
        branches = {ref.read_text().strip() for ref in (root / "refs").rglob("*") if ref.is_file()}
        # Downloading any file updates `main`, so the model may be complete only in an earlier revision.
        earlier = [snapshot for snapshot in root.glob("snapshots/*") if snapshot.name not in branches]
        earlier.sort(key=os.path.getmtime, reverse=True)
    except OSError:
        return None
    return next(filter(None, (_find_in(snapshot, quant) for snapshot in [root / "snapshots" / main, *earlier])), None)


def _find_in(snapshot: Path, quant: str | None) -> Path | None:
    files = {file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()}
    if quant and (parts := _gguf_parts(files, quant)):
        return snapshot / parts[0]
    if not quant and files >= {*_REQUIRED, *_weight_files(snapshot)}:
        return snapshot
    if not quant and _default_variant_file(snapshot).is_file():
        quant = _default_variant_file(snapshot).read_text()
    export = quant and onnx_files.choose(files, quant)
    return snapshot / export if export else None


def _default_variant_file(snapshot: Path) -> Path:
    """This file records which ONNX export the bare id means, since a partial cache cannot show that."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / "stoker-default-variant"


def download_model(repository: str, quant: str | None) -> Path:
    from huggingface_hub import errors, list_repo_files

    from stoker.models.hub.download import download_files

    def download(names: Sequence[str]) -> Path:
        return download_files(repository, [name for name in names if name in files], repository_folder(repository))

    try:
        files = set(list_repo_files(repository))
        if quant and (parts := _gguf_parts(files, quant)):
            return download(parts) / parts[0]
        # Weights, and then any graph, come last, so that their presence marks a complete download.
        if not quant and files >= set(_REQUIRED) and files & {_INDEX, "model.safetensors"}:
            settings = [*_REQUIRED, *_OPTIONAL, _INDEX]
            weights = sorted(_weight_files(download(settings)))
            return download([*settings, *weights])  # `main` may move to another snapshot while the weights arrive.
        if not (export := onnx_files.choose(files, quant)):
            raise ModelError(_explain_absence(repository, quant, files))
        parts = [name for name in onnx_files.parts(files, export) if not name.endswith(_OTHER_WEIGHTS)]
        graphs = [name for name in parts if name.endswith(".onnx")]
        supporting = {*_REQUIRED, *_SETTINGS, *_TEMPLATES, *parts} - set(graphs)
        snapshot = download([*sorted(supporting), *graphs])
        if not quant:
            record = _default_variant_file(snapshot)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(next(name for name, path in onnx_files.variants(files).items() if path == export))
        return snapshot / export
    except ModelError:
        raise
    except errors.GatedRepoError:
        steps = "accept its terms on its Hugging Face page, then set HF_TOKEN to a token of that account"
        raise ModelError(f"{repository} is gated: {steps}") from None
    except errors.RepositoryNotFoundError:
        steps = "check its spelling, or set HF_TOKEN if it is private"
        raise UnknownModelError(f"{repository} is neither a local path nor a Hugging Face model: {steps}") from None
    except Exception as error:  # huggingface_hub does not wrap its clients' errors
        reason = " ".join(str(error).split()) or type(error).__name__
        problem = f"{repository} is not a local path, and cannot be downloaded"
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UnknownModelError(f"{problem}; check its spelling and HF_TOKEN: {reason}") from None
        raise ModelError(f"{problem}: {reason}") from None


def _weight_files(folder: Path) -> set[str]:
    try:
        return set(map(str, json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    except FileNotFoundError:
        return {"model.safetensors"}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise ModelError(f"{folder / _INDEX} is damaged") from None


def _gguf_parts(files: Collection[str], quant: str) -> list[str]:
    """Returns all parts of this quantization in order, or none if any is missing."""
    pattern = re.compile(rf"(?P<stem>(?:.*[-._/])?{re.escape(quant)}){_PART}", re.IGNORECASE)
    matches = list(filter(None, (pattern.fullmatch(name) for name in files if "mmproj" not in name)))
    if not matches:
        return []
    best = min(matches, key=lambda match: (len(match["stem"]), len(match[0]), match[0]))
    if not (count := best["count"]):
        return [best[0]]
    parts = [f"{best['stem']}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]
    return parts if all(part in files for part in parts) else []


def gguf_quants(files: Collection[str]) -> list[str]:
    matches = [re.search(rf"(\w+){_PART}$", name, re.ASCII) for name in files if "mmproj" not in name]
    return sorted({match[1] for match in matches if match})


def _explain_absence(repository: str, quant: str | None, files: Collection[str]) -> str:
    if offered := gguf_quants(files):
        problem = f"has no complete {quant} file" if quant else "holds GGUF files"
        return f"{repository} {problem}; write {repository}:QUANT with one of {', '.join(offered)}"
    if exports := onnx_files.variants(files):
        problem = f"has no {quant} export" if quant else "holds ONNX exports"
        return f"{repository} {problem}; write {repository}:VARIANT with one of {', '.join(sorted(exports))}"
    missing = next((name for name in _REQUIRED if name not in files), "model.safetensors")
    return f"{repository} has no {'GGUF or ONNX files' if quant else missing}"
