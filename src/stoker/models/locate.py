"""From a MODEL argument to a path on disk."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from stoker.errors import ModelError
from stoker.models.hub import fetch
from stoker.options import EngineOptions

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?", re.ASCII)


class Located(NamedTuple):
    name: str
    path: Path


def locate(model: str | os.PathLike[str]) -> Located:
    """Find a folder, a GGUF file or a Hugging Face id, which is downloaded if need be. What is on disk wins."""
    # Links are not resolved: in the Hugging Face cache they lead to blobs without names or siblings.
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    if os.fspath(model) and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
        return Located(path.name, path)
    if isinstance(model, str) and not model.endswith(".gguf") and (hub_id := _HUB_ID.fullmatch(model)):
        return Located(model, fetch(hub_id["repository"], hub_id["quant"]))
    raise ModelError(f"{os.fspath(model)!r} is missing; a model is a folder, a .gguf file or a Hugging Face id")


def with_draft_model_located(options: EngineOptions) -> EngineOptions:
    """An engine process is given only paths."""
    if options.draft_model is None:
        return options
    return structs.replace(options, speculate=f"draft:{locate(options.draft_model).path}")
