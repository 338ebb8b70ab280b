"""Finds a model on disk that could draft for another, without using the network."""

from contextlib import suppress
from pathlib import Path

from stoker.errors import ModelError
from stoker.models.hub.installed import Installed, installed_models, stored_size
from stoker.models.mtp_head import is_mtp_head
from stoker.models.reader import open_checkpoint, summarize
from stoker.models.runtime_choice import native_obstacle
from stoker.models.tokenizers.loading import first_difference, ordinary_tokens
from stoker.options import EngineOptions

_MIN_SIZE_RATIO = 4  # A larger draft model costs about as much time as it saves.


def find_draft_model(path: Path, weight_bytes: int) -> Installed | None:
    """Returns the smallest suitable model for the native runtime, in the Hugging Face cache or beside a GGUF file.

    `weight_bytes` is the size in memory of the model at `path`.
    """
    vocabulary = None
    for model in sorted([*installed_models(), *_files_beside(path)], key=lambda model: model.size):
        if model.size > weight_bytes:  # Loading shrinks a file at most fourfold, so the rest are too large.
            break
        with suppress(ModelError):
            if model.format != "onnx" and _is_small_generator(model.path, weight_bytes // _MIN_SIZE_RATIO):
                vocabulary = vocabulary or ordinary_tokens(open_checkpoint(path))
                if _agree(vocabulary, ordinary_tokens(open_checkpoint(model.path))):
                    return model
    return None


def _files_beside(path: Path) -> list[Installed]:
    files = sorted(path.parent.glob("*.gguf")) if path.suffix == ".gguf" else []
    return [Installed(str(file), file, "gguf", stored_size(file)) for file in files if file.is_file()]


def _is_small_generator(path: Path, max_bytes: int) -> bool:
    summary = summarize(path, EngineOptions())
    if summary.task != "generate" or summary.footprint.weights > max_bytes:
        return False
    checkpoint = open_checkpoint(path)
    return not native_obstacle(checkpoint) and not is_mtp_head(checkpoint)


def _agree(ours: dict[int, str], theirs: dict[int, str]) -> bool:
    """The loader also accepts a model that lacks most tokens, but such a model would draft little."""
    return len(ours.keys() & theirs.keys()) > len(ours) / 2 and first_difference(ours, theirs) is None
