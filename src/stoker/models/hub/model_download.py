"""Downloads a model from the Hugging Face Hub, once its headers show that an installed runtime can run it."""

import errno
import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from stoker.errors import ModelError
from stoker.models.formats import lora_files, onnx_files
from stoker.models.formats.gguf import files as gguf_files
from stoker.models.formats.safetensors import check_no_adapter
from stoker.models.formats.safetensors_files import (
    INDEX,
    SHARD_GLOB,
    SINGLE,
    candidate_weight_sets,
    explain_other_weights,
)
from stoker.models.hub.file_download import DiskFullError, describe_file, download_files, finish_download
from stoker.models.hub.installed import weight_files
from stoker.models.hub.names import HubName
from stoker.models.hub.preview import check_before_download
from stoker.models.hub.repository import (
    cache_root,
    default_variant_file,
    module_files,
    repository_folder,
    tokenizer_files,
)
from stoker.options import EngineOptions

_SETTINGS = (
    "config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json",
)  # fmt: skip
_POOLING = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json")
_IMAGES = ("preprocessor_config.json", "processor_config.json")
_WEIGHTS = (INDEX, SINGLE, SHARD_GLOB)
_OTHER_WEIGHTS = (".safetensors", ".gguf", ".pt", ".pth")
_LIBRARY_ADVICE = re.compile(r"\.? (For more information|This is usually) .*")  # It is meant for programmers.


class UnknownModelError(ModelError):
    """No repository has this name."""


class UnreachableError(ModelError):
    """The Hub gave no usable answer."""


class _Repository:
    def __init__(self, name: HubName, options: EngineOptions | None) -> None:
        self.name = name
        self._options = options
        self._commit: str | None = None  # The first download fixes it, since a branch may move meanwhile.
        self.files = set(huggingface_hub.list_repo_files(name.repository, revision=name.revision))
        templates = sorted(fnmatch.filter(self.files, "additional_chat_templates/*.jinja"))
        self.settings = [*_SETTINGS, *templates, *tokenizer_files(self.files)]

    def download(self, names: Sequence[str]) -> Path:
        """Skips the names that the repository lacks, and returns the snapshot."""
        present = [name for name in dict.fromkeys(names) if name in self.files]
        snapshot = download_files(self.name, present, repository_folder(self.name.repository), self._commit)
        self._commit = snapshot.name
        return snapshot

    def finish(self, names: Sequence[str], chosen: str = "") -> Path:
        """Downloads all of the model's files, and returns its path. `chosen` is its GGUF file or ONNX export."""
        snapshot = self.download(names)
        if chosen and not self.name.variant:
            (record := default_variant_file(snapshot)).parent.mkdir(parents=True, exist_ok=True)
            record.write_text(chosen, "utf-8")
        finish_download(self.name, snapshot)
        return snapshot / chosen

    def check(self, model: str, weights: Sequence[str], snapshot: Path | None = None) -> None:
        if not (self._options and self._options.listen):  # Engines that others start have their own runtimes.
            check_before_download(self.name, model, weights, snapshot, self._options)


def download_model(name: HubName, options: EngineOptions | None) -> Path:
    """Weights, and then any graph, come last, so that their presence marks a complete download."""
    with _hub_errors(name):
        repository = _Repository(name, options)
        files = repository.files
        if not name.variant and lora_files.is_peft_adapter(files):
            return _download_peft(repository)
        has_weights = any(fnmatch.filter(files, pattern) for pattern in _WEIGHTS)
        if not name.variant and has_weights and "config.json" in files and tokenizer_files(files):
            return _download_safetensors(repository)
        export = onnx_files.choose(files, name.variant)
        if (name.variant or not export) and (parts := gguf_files.choose(files, name.variant)):
            repository.check(chosen := parts[0], parts)
            projector = None if gguf_files.companion_kind(chosen) else gguf_files.companion(files, chosen, "mmproj")
            return repository.finish([*filter(None, [projector]), *parts], chosen)
        if not export:
            raise ModelError(_explain_absence(name, files))
        return _download_export(repository, export)


def is_newest(name: HubName, model: Path) -> bool:
    """Whether a model in the cache is of the commit that its revision names on the Hub."""
    folder = repository_folder(name.repository)
    commit, *parts = weight_files(model)[0].relative_to(folder / "snapshots").parts
    with _hub_errors(name):
        try:
            return describe_file(name.repository, "/".join(parts), name.revision, folder).commit == commit
        except errors.EntryNotFoundError:
            return False


def download_adapter(name: HubName) -> Path:
    with _hub_errors(name):
        repository = _Repository(name, None)
        if not name.variant and lora_files.PEFT_CONFIG in repository.files:
            return _download_peft(repository)
        files = fnmatch.filter(repository.files, "*.gguf")
        if not name.variant and len(files) == 1:
            chosen = files[0]
        elif parts := gguf_files.choose(repository.files, name.variant):
            chosen = parts[0]
        else:
            raise ModelError(_explain_absence(name, files) if files else f"{name} holds no LoRA adapter")
        return repository.finish([chosen], chosen)


def _download_peft(repository: _Repository) -> Path:
    if lora_files.PEFT_WEIGHTS not in repository.files:
        raise ModelError(f"{repository.name} has no {lora_files.PEFT_WEIGHTS}; a pickled adapter is not read")
    settings = [name for name in repository.settings if name not in tokenizer_files(repository.files)]
    return repository.finish([lora_files.PEFT_CONFIG, *settings, lora_files.PEFT_WEIGHTS])


def download_companion(name: HubName, model: Path, kind: gguf_files.Companion) -> None:
    """Adds the file to the snapshot of a GGUF model in the cache, if the repository has one."""
    commit, *parts = model.relative_to(repository_folder(name.repository) / "snapshots").parts
    with _hub_errors(name):
        files = huggingface_hub.list_repo_files(name.repository, revision=name.revision)
        if companion := gguf_files.companion(files, "/".join(parts), kind):
            download_files(name, [companion], repository_folder(name.repository), commit)


def _download_safetensors(repository: _Repository) -> Path:
    check_no_adapter(repository.name, repository.files)
    names = [*repository.settings, *_POOLING, *_IMAGES, INDEX]
    snapshot = repository.download(names)
    if modules := module_files(snapshot):
        snapshot = repository.download(names := [*names, *modules])
    weights = candidate_weight_sets(snapshot, repository.files)[0]
    if missing := [name for name in (*weights, *module_files(snapshot, "Dense")) if name not in repository.files]:
        raise ModelError(f"{repository.name} has no {missing[0]}")
    repository.check(".", weights, snapshot)
    return repository.finish([*names, *weights])


def _download_export(repository: _Repository, export: str) -> Path:
    parts = [name for name in onnx_files.parts(repository.files, export) if not name.endswith(_OTHER_WEIGHTS)]
    settings = [name for name in (*repository.settings, *parts) if name.endswith((".json", ".jinja"))]
    graphs = [name for name in parts if name.endswith(".onnx")]
    snapshot = repository.download(settings) if repository.files.intersection(settings) else None
    repository.check(export, graphs, snapshot)
    return repository.finish([*settings, *(name for name in parts if name not in graphs), *graphs], export)


@contextmanager
def _hub_errors(name: HubName) -> Iterator[None]:
    repository = name.repository
    try:
        yield
    except ModelError:
        raise
    except errors.GatedRepoError:
        steps = "accept its terms on its Hugging Face page, then set HF_TOKEN to a token of that account"
        raise ModelError(f"{repository} is gated: {steps}") from None
    except errors.RepositoryNotFoundError:
        steps = "check its spelling, or set HF_TOKEN if it is private"
        raise UnknownModelError(f"{repository} is not a Hugging Face model: {steps}") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repository} has no branch, tag or commit named {name.revision or 'main'}") from None
    except Exception as error:  # huggingface_hub does not wrap its clients' errors
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"{cache_root()} became full; free some space, and pull {name} again") from None
        reason = _LIBRARY_ADVICE.sub("", " ".join(str(error).split())) or type(error).__name__
        problem = f"{repository} cannot be downloaded"
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UnknownModelError(f"{problem}; check its spelling and HF_TOKEN: {reason}") from None
        raise UnreachableError(f"{problem}: {reason}") from None


def _explain_absence(name: HubName, files: Collection[str]) -> str:
    bare, variant = name._replace(variant=None), name.variant
    if variant and variant.endswith(".gguf") and (kind := gguf_files.companion_kind(variant)):
        return f"{variant} is no model, but a model's {kind} file; name {bare}, or one of its quantizations"
    if offered := gguf_files.variants(files):
        problem = f"has no complete {variant} file" if variant else "has neither a Q4_K_M nor a Q8_0 file"
        return f"{bare} {problem}; write {bare}:QUANT with one of {', '.join(sorted(offered))}"
    if exports := onnx_files.variants(files):
        problem = f"has no {variant} export" if variant else "holds ONNX exports"
        return f"{bare} {problem}; write {bare}:VARIANT with one of {', '.join(sorted(exports))}"
    if any(file.endswith(".gguf") for file in files):
        return f"{bare} has no complete GGUF model: its files are projectors, draft heads or parts of a model"
    if variant:
        return f"{bare} has no GGUF or ONNX files"
    if lora_files.PEFT_CONFIG in files and "config.json" not in files:
        return f"{bare} holds an adapter's settings, but no {lora_files.PEFT_WEIGHTS}"
    if other := explain_other_weights(files):
        return f"{bare} {other}"
    missing = SINGLE if tokenizer_files(set(files)) else "tokenizer.json"
    return f"{bare} has no {missing if 'config.json' in files else 'config.json'}"
