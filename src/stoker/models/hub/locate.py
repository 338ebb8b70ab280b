"""Resolves a MODEL argument to a path on disk."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from stoker.errors import ModelError
from stoker.models.hub.repository import UnknownModelError, download_model, find_cached
from stoker.options import EngineOptions

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?", re.ASCII)


class Located(NamedTuple):
    name: str
    path: Path


def locate(model: str | os.PathLike[str], *, download: bool = True) -> Located:
    """Resolves a folder, a GGUF file or a Hugging Face id. It downloads only what is not on disk."""
    name = os.fspath(model)
    # Links are not resolved: in the Hugging Face cache they lead to blobs without names or siblings.
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    if name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
        return Located(path.name, path)
    hub_id = HUB_ID.fullmatch(name)
    if not hub_id or not isinstance(model, str) or name.endswith(".gguf"):
        raise ModelError(f"{name!r} is missing; a model is a folder, a .gguf file or a Hugging Face id{_hint(name)}")
    found = find_cached(*hub_id.groups())
    try:
        if not found and download:
            found = download_model(*hub_id.groups())
    except UnknownModelError as error:
        raise ModelError(f"{error}{_hint(model)}") from None
    if not found:
        raise ModelError(f"{model} is not on disk; get it with: stoker pull {model}{_hint(model)}")
    return Located(model, found)


def _hint(name: str) -> str:
    """Suggests installed models that resemble or contain the name, with or without its owner."""
    from difflib import get_close_matches

    from stoker.models.hub.installed import installed_models

    names = [model.name for model in installed_models()]
    spellings = {(one if "/" in name else one.partition("/")[2]).lower(): one for one in names}
    close = get_close_matches(name.lower(), spellings, n=1, cutoff=0.8)
    close = close or [spelling for spelling in spellings if name and name.lower() in spelling][:3]
    return f" (did you mean {' or '.join(spellings[one] for one in close)}?)" if close else ""


def with_draft_model_located(options: EngineOptions) -> EngineOptions:
    """Replaces the draft model's name by its path, since an engine process takes only paths."""
    if options.draft_model is None:
        return options
    return structs.replace(options, speculate=f"draft:{locate(options.draft_model).path}")
