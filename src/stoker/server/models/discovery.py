"""Decides which of the models on disk can be offered."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from stoker.engine_client.model_files import ModelFiles
from stoker.errors import ModelError
from stoker.models.hub.installed import installed_models
from stoker.models.hub.locate import Located
from stoker.options import EngineOptions

log = logging.getLogger(__name__)

_OTHER_TASK = "it is not a language, embedding, reranking or speech model"
_logged: set[Path] = set()  # The reason changes while a file is being copied, so only the first is logged.


def find_usable(served: Sequence[Located], other_names: Iterable[str]) -> tuple[list[Located], dict[str, str]]:
    """Returns the usable models on disk, and why each other one is not. It skips the given models and names."""
    taken = {*other_names, *(part for model in served for part in (model.name, model.own_files))}
    usable, unusable = [], {}
    for name, path, format, *_ in installed_models():
        if format == "lora" or name in taken or path in taken:
            continue
        if not (reason := why_unusable(path)):
            usable.append(Located(name, path))
            continue
        unusable[name] = reason
        if reason != _OTHER_TASK and path not in _logged:  # Other programs share the cache.
            _logged.add(path)
            log.warning("%s is not offered: %s", name, reason)
    return usable, unusable


def why_unusable(path: Path) -> str:
    """Returns an empty string for a usable model. The headers are read again only if the files have changed."""
    return _check_headers(path, ModelFiles(path).stamp)


@lru_cache(maxsize=4096)
def _check_headers(path: Path, _stamp: Hashable) -> str:
    # These imports are slow, and must not delay the start of a lone engine.
    from stoker.models.reader import open_checkpoint, summarize
    from stoker.models.runtime_choice import built_for_accelerator, predict_runtime

    try:
        summary = summarize(path, EngineOptions())
        if summary.task and not summary.runtime:
            predict_runtime(open_checkpoint(path), EngineOptions(), built_for_accelerator)  # It raises the reason.
    except (ModelError, OSError) as error:
        return str(error)
    return "" if summary.task else _OTHER_TASK
