"""Opening a checkpoint of any format."""

from pathlib import Path

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.gguf_checkpoint import read_gguf
from stoker.models.onnx_checkpoint import holds_onnx, read_onnx
from stoker.models.safetensors_checkpoint import holds_safetensors, read_safetensors


def open_checkpoint(path: Path) -> Checkpoint:
    """Read and check the headers of a model folder, a GGUF file or an ONNX graph. No weights are loaded."""
    try:
        if not path.is_dir():
            return read_onnx(path) if path.suffix == ".onnx" else read_gguf(path)
        return read_onnx(path) if not holds_safetensors(path) and holds_onnx(path) else read_safetensors(path)
    except FileNotFoundError as error:
        raise ModelError(f"{error.filename} is missing") from None
    except OSError as error:
        raise ModelError(f"{error.filename or path} cannot be read: {error.strerror}") from None
