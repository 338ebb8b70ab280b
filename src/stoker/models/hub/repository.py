"""Models on the Hugging Face Hub, kept in the cache that other tools share."""

import json
import os
import re
from collections.abc import Collection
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
    """Nothing has this name, so it may be misspelt."""


def fetch(repository: str, quant: str | None) -> Path:
    """The model's folder, or the GGUF file or ONNX export that `quant` names. A complete copy needs no network."""
    return find_cached(repository, quant) or _download(repository, quant)


def cache_root() -> Path:
    # The cache's layout is documented, and importing its library would be a good part of our start-up time.
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def repository_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def find_cached(repository: str, quant: str | None) -> Path | None:
    """Downloading any file moves `main` on, so a model may be whole only in an earlier revision."""
    root = repository_folder(repository)
    try:
        main = (root / "refs" / "main").read_text().strip()
        branches = {ref.read_text().strip() for ref in (root / "refs").rglob("*") if ref.is_file()}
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
    if not quant and (note := _default_note(snapshot)).is_file():
        quant = note.read_text()
    return snapshot / export if quant and (export := onnx_files.choose(files, quant)) else None


def _default_note(snapshot: Path) -> Path:
    """It names the ONNX export that the bare id means, which the files that happen to be cached cannot tell."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / "stoker-default-variant"


def _download(repository: str, quant: str | None) -> Path:
    from huggingface_hub import errors, list_repo_files

    from stoker.models.hub.download import download_files

    def download(names: Collection[str]) -> Path:
        return download_files(repository, files.intersection(names), repository_folder(repository))

    try:
        files = set(list_repo_files(repository))
        if quant and (parts := _gguf_parts(files, quant)):
            return download(parts) / parts[0]
        # Weights come last, and a graph after them, so that having these means having everything.
        if not quant and files >= set(_REQUIRED) and files & {_INDEX, "model.safetensors"}:
            return download(_weight_files(download([*_REQUIRED, *_OPTIONAL, _INDEX])))
        if not (export := onnx_files.choose(files, quant)):
            raise ModelError(_explain_absence(repository, quant, files))
        parts = [name for name in onnx_files.parts(files, export) if not name.endswith(_OTHER_WEIGHTS)]
        graphs = [name for name in parts if name.endswith(".onnx")]
        download({*_REQUIRED, *_SETTINGS, *_TEMPLATES, *parts} - set(graphs))
        snapshot = download(graphs)
        if not quant:
            (note := _default_note(snapshot)).parent.mkdir(parents=True, exist_ok=True)
            note.write_text(next(name for name, path in onnx_files.variants(files).items() if path == export))
        return snapshot / export
    except ModelError:
        raise
    except errors.GatedRepoError:
        steps = "accept its terms on its Hugging Face page, then set HF_TOKEN to a token of that account"
        raise ModelError(f"{repository} is gated: {steps}") from None
    except errors.RepositoryNotFoundError:
        steps = "check its spelling, or set HF_TOKEN if it is private"
        raise UnknownModelError(f"{repository} is neither a local path nor a Hugging Face model: {steps}") from None
    except Exception as error:  # the library lets the errors of its HTTP and storage clients through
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
    """All parts of the model with this quantization, in order; nothing if one is absent."""
    pattern = re.compile(rf"(?P<stem>(?:.*[-._/])?{re.escape(quant)}){_PART}", re.IGNORECASE)
    matches = [match for name in files if "mmproj" not in name and (match := pattern.fullmatch(name))]
    if not matches:
        return []
    best = min(matches, key=lambda match: (len(match["stem"]), len(match[0]), match[0]))
    if not (count := best["count"]):
        return [best[0]]
    parts = [f"{best['stem']}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]
    return parts if all(part in files for part in parts) else []


def _explain_absence(repository: str, quant: str | None, files: Collection[str]) -> str:
    pattern = re.compile(rf"(\w+){_PART}$")
    offered = sorted({match[1] for name in files if "mmproj" not in name and (match := pattern.search(name))})
    if offered:
        problem = f"has no complete {quant} file" if quant else "holds GGUF files"
        return f"{repository} {problem}; write {repository}:QUANT with one of {', '.join(offered)}"
    if exports := onnx_files.variants(files):
        problem = f"has no {quant} export" if quant else "holds ONNX exports"
        return f"{repository} {problem}; write {repository}:VARIANT with one of {', '.join(sorted(exports))}"
    missing = (
        "GGUF or ONNX files" if quant else next((name for name in _REQUIRED if name not in files), "model.safetensors")
    )
    return f"{repository} has no {missing}"
