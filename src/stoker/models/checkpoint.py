"""A model on disk, described the same way whatever its format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args

import msgspec

from stoker.errors import ModelError

if TYPE_CHECKING:  # Finding a model reads JSON files, and should not wait for numpy.
    from stoker.models.tensors import TensorInfo

MODEL_DEFAULT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # what a model's files can set

JsonObject = dict[str, Any]
FileName = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
Format = Literal["safetensors", "gguf", "onnx", "mlx"]  # "mlx" is safetensors quantized by MLX
T = TypeVar("T", bound=msgspec.Struct)


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # a GGUF file, or the folder with the tokenizer
    format: Format
    config: JsonObject  # as in config.json; a GGUF file's keys are translated
    config_file: Path
    vocab_size: int
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, float | int]  # any of `MODEL_DEFAULT_FIELDS`
    weight_files: tuple[Path, ...]  # an ONNX graph, or a GGUF model's first part, comes first
    stored_config: JsonObject = field(default_factory=dict)  # all of config.json, unchanged; empty for GGUF
    tensors: dict[str, "TensorInfo"] = field(default_factory=dict)  # by stored name; empty for ONNX
    metadata: dict[str, Any] = field(default_factory=dict)  # GGUF keys, or a GenAI export's session options
    unsupported: str = ""  # why `config` or `tensors` do not fully describe the model, if they do not
    projector: Path | None = None  # the file with a GGUF model's vision encoder, which llama.cpp calls mmproj
    mtp_file: Path | None = None  # a GGUF model's multi-token prediction head, if that is a file of its own
    skipped_parts: tuple[str, ...] = ()  # what a GGUF file holds besides `tensors`, such as a vision encoder
    system_prompt: str = ""  # for a conversation that has none, as an Ollama model may set it
    warnings: tuple[str, ...] = ()  # what the files hold that is not used; they are logged when the model loads

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def stored_size(self) -> int:
        return sum(file.stat().st_size for file in self.weight_files)

    def gguf_value(self, key: str) -> Any:
        """Returns the metadata under the architecture's prefix, or None."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")

    def parse_config(self, schema: type[T]) -> T:
        """Validates the config against `schema`. A null counts as absent, unless the field can be None."""
        nullable = {key.name for key in msgspec.structs.fields(schema) if type(None) in get_args(key.type)}
        try:
            return msgspec.convert({k: v for k, v in self.config.items() if v is not None or k in nullable}, schema)
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.config_file}: unsupported model configuration: {error}") from None


def read_json(file: Path, *, required: bool = True) -> JsonObject:
    """Reads a JSON object. It may be in UTF-16 or have a byte order mark, as Windows editors save it."""
    try:
        value = _without_surrogates(json.loads(file.read_bytes()))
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


def _without_surrogates(value: Any) -> Any:
    """JSON can spell half of a surrogate pair, which no path, message or reply can hold."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def read_json_as(file: Path, schema: type[T]) -> T:
    """A missing file counts as an empty object."""
    return validate(file, read_json(file, required=False), schema)


def validate(file: Path, content: JsonObject, schema: type[T]) -> T:
    try:
        return msgspec.convert(content, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise ModelError(f"{file}: {error}") from None
