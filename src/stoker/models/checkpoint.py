"""A model on disk, described the same way whatever its format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec

from stoker.errors import ModelError
from stoker.models.tensors import TensorInfo

# The key of the whole model's config within the text model's, and the modules that hold the tensors for pictures.
VISION, TOWER, CONNECTOR = "vision", "vision.tower", "vision.connector"

Format = Literal["safetensors", "gguf", "onnx", "mlx"]  # the last is safetensors that MLX has quantized
T = TypeVar("T", bound=msgspec.Struct)


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # a GGUF file, or the folder with the tokenizer
    format: Format
    config: dict[str, Any]  # as in config.json; a GGUF file's keys are translated
    tensors: dict[str, TensorInfo]  # under the file's own names; empty for ONNX
    metadata: dict[str, Any]  # a GGUF file's keys and values, with arrays as lists; a GenAI export's session settings
    vocab_size: int
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, float | int]  # any of temperature, top_k, top_p, min_p and repetition_penalty
    weight_files: tuple[Path, ...]  # an ONNX graph, or a GGUF model's first part, comes first
    unsupported: str = ""  # what of a GGUF file's metadata the config does not express
    described_by: Path | None = None  # where the config comes from, if not from the usual place

    @property
    def config_file(self) -> Path:
        return self.described_by or (self.path if self.format == "gguf" else self.path / "config.json")

    @property
    def stored_size(self) -> int:
        return sum(file.stat().st_size for file in self.weight_files)

    def settings(self, schema: type[T]) -> T:
        """The config, checked against `schema`. Null means absent, unless the field can be None."""
        nullable = {field.name for field in msgspec.structs.fields(schema) if type(None) in get_args(field.type)}
        try:
            return msgspec.convert({k: v for k, v in self.config.items() if v is not None or k in nullable}, schema)
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.config_file}: unsupported model configuration: {error}") from None


def read_json(file: Path, *, required: bool = True) -> dict[str, Any]:
    """A model's JSON file, also as Windows editors save it."""
    try:
        value = json.loads(file.read_bytes())
    except FileNotFoundError:
        if required:
            raise ModelError(f"{file} is missing") from None
        return {}
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{file} must hold a JSON object")
    return value
