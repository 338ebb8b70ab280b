"""Opening a checkpoint of either format."""

from pathlib import Path

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.gguf_checkpoint import read_gguf
from stoker.models.safetensors_checkpoint import read_safetensors


def open_checkpoint(path: Path) -> Checkpoint:
    """Read and check the headers of a model folder or a GGUF file. No weights are loaded."""
    try:
        return read_safetensors(path) if path.is_dir() else read_gguf(path)
    except FileNotFoundError as error:
        raise ModelError(f"{error.filename} is missing") from None
    except OSError as error:
        raise ModelError(f"{error.filename or path} cannot be read: {error.strerror}") from None
