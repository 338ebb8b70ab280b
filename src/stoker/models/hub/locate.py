"""Resolves a MODEL argument to a path on disk."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from stoker.errors import ModelError
from stoker.models.formats.gguf import files as gguf_files
from stoker.models.formats.lora_files import base_model_of, check_not_beside_adapter, is_adapter
from stoker.models.hub.lm_studio import find_in_lm_studio
from stoker.models.hub.names import HubName, has_hub_host, parse_hub_name
from stoker.models.hub.ollama import find_in_ollama
from stoker.models.hub.repository import files_in, find_cached, repository_folder, snapshots
from stoker.options import EngineOptions

_KINDS = "a folder, a .gguf file, a Hugging Face id or URL, or a model that Ollama or LM Studio holds"


class Located(NamedTuple):
    name: str
    path: Path
    adapter: Path | None = None  # If the name is a LoRA adapter's, `path` is its base model.

    @property
    def own_files(self) -> Path:
        """What the name stands for, which is the adapter if the name is an adapter's."""
        return self.adapter or self.path


def locate(
    model: str | os.PathLike[str],
    options: EngineOptions | None = None,
    *,
    download: bool = True,
    takes_paths: bool = True,
) -> Located:
    """Downloads only what is not on disk, and only if it can run with `options`. Without them, any will do.

    Without `takes_paths`, neither `model` nor an adapter's base model is ever read as a path.
    """
    name, path, _ = found = _locate(model, options, download, takes_paths)
    if not is_adapter(path):
        check_not_beside_adapter(path)
        return found
    base, revision = base_model_of(path)
    advice = f"name its base model, and add --lora NAME={os.fspath(model)}"
    if not base:
        raise ModelError(f"{name} is a LoRA adapter that does not say which model it is for; {advice}")
    if revision and (hub_name := parse_hub_name(base)) and not os.path.exists(base):  # noqa: PTH110
        base = str(hub_name._replace(revision=revision))
    try:
        base_path = _locate(base, options, download, takes_paths).path
    except ModelError as error:
        raise ModelError(f"{name} is a LoRA adapter, and its base model cannot be used ({error}); {advice}") from None
    return Located(name, base_path, path)


def locate_adapter(source: str, *, download: bool = True) -> Path:
    """Takes a path or a Hugging Face id."""
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111
    if source and os.path.exists(path):  # noqa: PTH110
        check_not_beside_adapter(path)
        return path
    if not (hub_name := parse_hub_name(source)):
        raise ModelError(f"'{source}' is missing; an adapter is a folder, a .gguf file or a Hugging Face id")
    if found := find_cached(*hub_name):
        return found
    if not download:
        raise ModelError(f"{source} is not on disk; if it is a Hugging Face id, get it with: stoker pull {source}")
    from stoker.models.hub.model_download import download_adapter

    return download_adapter(hub_name)


def _locate(model: str | os.PathLike[str], options: EngineOptions | None, download: bool, takes_paths: bool) -> Located:
    name = os.fspath(model)
    # Links are not resolved: in the Hugging Face cache they lead to blobs without names or siblings.
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    if takes_paths and name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
        return Located(path.name, path)
    found = find_on_disk(model) if isinstance(model, str) else None
    hub_name = parse_hub_name(model) if isinstance(model, str) else None
    if not found:
        if not hub_name and not takes_paths:
            raise ModelError(f"'{name}' is not a Hugging Face id")
        if not hub_name:
            raise ModelError(f"'{name}' is missing; a model is {_KINDS}{_hint(name)}")
        if not download:
            if not (found := _cached_quantization(hub_name)):
                raise ModelError(f"{name} is not on disk; get it with: stoker pull {name}{_hint(name)}")
        else:
            found = _download(hub_name, options, takes_paths)
    if download and options and options.speculate == "mtp" and hub_name and not is_adapter(found):
        _fetch_mtp_head(hub_name, found)
    return Located(name, found)


def find_on_disk(name: str) -> Path | None:
    """Looks in the Hugging Face cache, then in Ollama's store, then in LM Studio's folder."""
    hub_name = parse_hub_name(name)
    cached = find_cached(*hub_name) if hub_name else None
    if cached and not has_hub_host(name):  # With the host, it may be Ollama's own name for its copy.
        return cached
    held = find_in_ollama(name)
    if not held and not cached and hub_name and hub_name.variant:
        held = find_in_ollama(f"hf.co/{hub_name}")
    return held[1] if held else cached or find_in_lm_studio(name)


def fetch_companion(name: str, model: Path, kind: gguf_files.Companion) -> None:
    """Downloads a GGUF model's companion, if the model is in the Hugging Face cache and lacks it."""
    hub_name = parse_hub_name(name)
    is_cached = hub_name and model.suffix == ".gguf" and model.is_relative_to(repository_folder(hub_name.repository))
    if hub_name and is_cached and not gguf_files.companion_on_disk(model, kind):
        from stoker.models.hub.model_download import download_companion

        download_companion(hub_name, model, kind)


def _fetch_mtp_head(name: HubName, model: Path) -> None:
    """A GGUF model's head is a file of its repository. Some families keep theirs in a repository beside it."""
    from stoker.models.families import DECODERS
    from stoker.models.mtp_head import mtp_head_path
    from stoker.models.reader import open_checkpoint

    if not model.is_relative_to(repository_folder(name.repository)):
        return
    checkpoint = open_checkpoint(model)
    if mtp_head_path(checkpoint, "mtp") or checkpoint.gguf_value("nextn_predict_layers"):
        return
    try:
        if checkpoint.format == "gguf":
            fetch_companion(str(name), model, "mtp")
        elif (family := DECODERS.get(checkpoint.model_type)) and family.mtp_head_suffix:
            locate(name.repository + family.mtp_head_suffix)
    except ModelError as error:
        raise ModelError(f"the MTP head of {name} is not on disk: {error}") from None


def _download(name: HubName, options: EngineOptions | None, may_be_path: bool) -> Path:
    from stoker.models.hub.model_download import UnknownModelError, UnreachableError, download_model

    def explain(error: ModelError) -> str:
        subject = f"{name.repository} is not a local path, and" if may_be_path else name.repository
        return str(error).replace(name.repository, subject, 1)

    try:
        return download_model(name, options)
    except UnknownModelError as error:
        raise UnknownModelError(explain(error) + _hint(str(name))) from None
    except UnreachableError as error:
        if found := _cached_quantization(name):
            return found
        raise UnreachableError(explain(error)) from None


def _cached_quantization(name: HubName) -> Path | None:
    """Only the Hub can say what a bare id means. Without it, a cached GGUF file is the best guess."""
    for snapshot in snapshots(repository_folder(name.repository), name.revision) if not name.variant else ():
        if "config.json" not in (files := files_in(snapshot)) and (parts := gguf_files.choose(files, None)):
            return snapshot / parts[0]
    return None


def _hint(name: str) -> str:
    """Suggests installed models that resemble or contain the name, with or without its owner."""
    from difflib import get_close_matches

    from stoker.models.hub.installed import installed_models

    names = [model.name for model in installed_models()]
    spellings = {(one if "/" in name else one.rpartition("/")[2]).lower(): one for one in names}
    close = get_close_matches(name.lower(), spellings, n=1, cutoff=0.8)
    close = close or [spelling for spelling in spellings if name and name.lower() in spelling][:3]
    return f" (did you mean {' or '.join(spellings[one] for one in close)}?)" if close else ""


def with_paths_located(options: EngineOptions, default_adapter: Path | None = None) -> EngineOptions:
    """Replaces the names of the draft model and the adapters by paths, since an engine process takes only those."""
    lora = [f"{name}={locate_adapter(source)}" for name, source in options.adapters.items()]
    options = structs.replace(options, lora=(*lora, f"={default_adapter}") if default_adapter else tuple(lora))
    if options.draft_model is None:
        return options
    if (draft := locate(options.draft_model)).adapter:
        raise ModelError(f"{draft.name} is a LoRA adapter, and so cannot be the draft model")
    return structs.replace(options, speculate=f"draft:{draft.path}")
