"""Reads an ONNX export's GenAI or Hugging Face config, but not its graph."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, FileName, read_json, validate
from stoker.models.formats import onnx_files
from stoker.models.formats.safetensors import extract_text_model, folder_checkpoint

# Beyond these lengths, GenAI graphs switch to other RoPE factors, which would invalidate the cached keys.
_MAX_CONTEXT = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
# These session options are dropped, so that a downloaded model cannot read or write files.
_FILE_OPTIONS = re.compile("file|path|folder|dir|dump|debug|context")


class _GenAiDecoder(msgspec.Struct):
    filename: FileName = ""
    head_size: int | None = None
    hidden_size: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    num_hidden_layers: int | None = None
    session_options: dict[str, Any] = {}


class _GenAiModel(msgspec.Struct):
    type: str
    vocab_size: Annotated[int, msgspec.Meta(ge=1)]
    context_length: Annotated[int, msgspec.Meta(ge=1)]
    decoder: _GenAiDecoder
    eos_token_id: int | list[int] | None = None


class _GenAi(msgspec.Struct):
    model: _GenAiModel
    search: dict[str, Any] = {}


def holds_onnx(folder: Path) -> bool:
    return (folder / onnx_files.GENAI_CONFIG).exists() or any(name.endswith(".onnx") for name in _names(folder))


def read_onnx(path: Path) -> Checkpoint:
    """`path` is a folder or a graph."""
    folder, graph = (path, None) if path.is_dir() else (path.parent, path)
    if (folder / onnx_files.GENAI_CONFIG).exists():
        return _read_genai(folder, graph)
    if graph is None:
        return read_onnx(folder / _default_export(folder))
    root = _folder_with(folder, "config.json")
    file = root / "config.json"
    whole = read_json(file)
    config, _ = extract_text_model(whole, [])
    rope: Any = config.get("rope_scaling") or config.get("rope_parameters")
    is_longrope = isinstance(rope, dict) and "long_factor" in rope
    if is_longrope and (short := (config | rope).get("original_max_position_embeddings")):
        config["max_position_embeddings"] = short
    return folder_checkpoint(root, file, config, whole, {}, format="onnx", weight_files=onnx_files.with_data(graph))


def _read_genai(folder: Path, graph: Path | None) -> Checkpoint:
    file = folder / onnx_files.GENAI_CONFIG
    genai = validate(file, read_json(file), _GenAi)
    model, decoder = genai.model, genai.model.decoder
    if not decoder.filename:
        raise ModelError(f"{file}: the decoder has no filename; a pipeline of several graphs is not supported")
    config = {
        "model_type": model.type,
        "vocab_size": model.vocab_size,
        "max_position_embeddings": min(model.context_length, _MAX_CONTEXT.get(model.type, model.context_length)),
        "eos_token_id": model.eos_token_id,
        "head_dim": decoder.head_size,
    }
    for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"):
        config[key] = getattr(decoder, key)
    # GenAI's model builder fills in a top_k and a top_p even for a model that does not sample.
    unused = () if genai.search.get("do_sample") else ("top_k", "top_p")
    search = {key: value for key, value in genai.search.items() if key not in unused}
    options = {
        key: value
        for key, value in decoder.session_options.items()
        if "." in key and isinstance(value, str) and not _FILE_OPTIONS.search(key)
    }
    root = _folder_with(folder, "tokenizer.json")
    files = onnx_files.with_data(graph or folder / decoder.filename)
    return folder_checkpoint(root, file, config, config, search, format="onnx", weight_files=files, metadata=options)


def _folder_with(folder: Path, name: str) -> Path:
    """Returns the folder that has a shared file. A repository keeps those above its `onnx` subfolder."""
    return folder.parent if folder.name == "onnx" and not (folder / name).exists() else folder


def _names(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in (*folder.glob("*"), *folder.glob("onnx/*"))]


def _default_export(folder: Path) -> str:
    names = _names(folder)
    graphs = sorted(name for name in names if name.endswith(".onnx"))
    if chosen := onnx_files.choose(names, None) or (graphs[0] if len(graphs) == 1 else None):
        return chosen
    raise ModelError(f"{folder} holds several graphs; give the path of one: {', '.join(graphs)}")
