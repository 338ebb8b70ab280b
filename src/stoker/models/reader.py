"""Opens and summarizes a checkpoint of any format."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.footprint import Footprint, estimate
from stoker.models.formats.gguf.checkpoint import read_gguf
from stoker.models.formats.ollama import read_ollama
from stoker.models.formats.ollama_files import is_manifest
from stoker.models.formats.onnx import holds_onnx, read_onnx
from stoker.models.formats.safetensors import holds_safetensors, read_safetensors
from stoker.models.pooling import read_named_reranker, read_pooling
from stoker.models.runtime_choice import built_for_accelerator, generates, predict_runtime
from stoker.models.speech import transcribes
from stoker.options import EngineOptions


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads only the headers of a model folder, a GGUF file, an Ollama manifest or an ONNX graph."""
    try:
        if is_manifest(path):
            return read_ollama(path)
        if not path.is_dir():
            return read_onnx(path) if path.suffix == ".onnx" else read_gguf(path)
        return read_onnx(path) if not holds_safetensors(path) and holds_onnx(path) else read_safetensors(path)
    except FileNotFoundError as error:
        raise ModelError(f"{error.filename} is missing") from None
    except OSError as error:
        raise ModelError(f"{error.filename or path} cannot be read: {error.strerror}") from None


class Summary(NamedTuple):
    format: str
    family: str
    parameters: int
    element_type: str  # the type of most parameters
    size: int  # bytes on disk
    modified: float
    task: str | None  # generate, embed, rerank or transcribe; None if the model is made for something else
    sampling_defaults: dict[str, float | int]
    footprint: Footprint
    also_reranks: bool = False
    runtime: str = ""  # the one that would be chosen; empty if the headers rule out all of them
    system_prompt: str = ""


def summarize(path: Path, options: EngineOptions) -> Summary:
    checkpoint = open_checkpoint(path)
    pooling = read_pooling(checkpoint)
    footprint = estimate(checkpoint, options)
    by_type: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        by_type[tensor.type] += math.prod(tensor.shape)
    runtime = ""
    with suppress(ModelError):
        runtime = predict_runtime(checkpoint, options, built_for_accelerator)
    return Summary(
        format=checkpoint.format,
        family=str(checkpoint.config.get("model_type", "unknown")),
        parameters=by_type.total(),
        element_type=max(by_type, key=by_type.__getitem__, default="unknown"),
        size=checkpoint.stored_size,
        modified=max(file.stat().st_mtime for file in checkpoint.weight_files),
        task=pooling.task if pooling else _decoder_task(checkpoint),
        sampling_defaults=checkpoint.sampling_defaults,
        footprint=footprint._replace(context=pooling.max_tokens) if pooling else footprint,
        also_reranks=not pooling and read_named_reranker(checkpoint) is not None,
        runtime=runtime,
        system_prompt=checkpoint.system_prompt,
    )


def _decoder_task(checkpoint: Checkpoint) -> str | None:
    return "transcribe" if transcribes(checkpoint) else "generate" if generates(checkpoint) else None
