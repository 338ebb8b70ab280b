"""Reads a GGUF model's vision encoder from its projector, the file that llama.cpp calls mmproj."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS
from stoker.models.families.vision.config import ProjectorMetadata
from stoker.models.formats.gguf.checkpoint import read_header
from stoker.models.formats.gguf.translation import rename
from stoker.models.tensors import TensorInfo

_AUDIO_PREFIXES = ("a.", "mm.a.")


def read_projector(model: Checkpoint, file: Path, text: dict[str, Any]) -> Checkpoint:
    """Returns the encoder with Hugging Face's keys and names. `text` is the text model's config."""
    try:
        keys, tensors = read_header(file)
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}") from None
    if isinstance(sections := model.gguf_value("rope.dimension_sections"), list):
        text = text | {"rope_parameters": {"mrope_section": sections[:3]}}
    try:
        config, named = _translate(model, keys, tensors, text)
    except ValueError as error:
        raise ModelError(f"{file} is not a usable projector for this model: {error}") from None
    return replace(model, path=file, config_file=file, config=config, tensors=named, weight_files=(file,), metadata={})


def _translate(
    model: Checkpoint, keys: dict[str, Any], tensors: list[TensorInfo], text: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    kind = keys.get("clip.vision.projector_type", keys.get("clip.projector_type"))
    if not isinstance(kind, str):
        raise ValueError("it names no projector type")
    # A model type without GGUF names of its own is stored as the one whose graph it has.
    own = DECODERS[model.model_type]
    families = [own, *(one for one in DECODERS.values() if one.graph == own.graph and not one.gguf)]
    known = {cls.projector.type: (name, cls) for one in families for name, cls in one.multimodal.items() if cls}
    if kind not in known:
        raise ValueError(f"its type is {kind!r}, and this architecture takes {' or '.join(known) or 'none'}")
    model_type, names = known[kind][0], known[kind][1].projector
    if names.token not in model.metadata["tokenizer.ggml.tokens"]:
        raise ValueError(f"the model's vocabulary lacks {names.token}")
    gguf = ProjectorMetadata(keys, {one.name: one for one in tensors if not one.name.startswith(_AUDIO_PREFIXES)}, text)
    if (width := gguf.size("projection_dim", text["hidden_size"])) != text["hidden_size"]:
        raise ValueError(f"its embeddings have {width} dimensions, and the model's have {text['hidden_size']}")
    config = {"model_type": model_type, "text_config": text} | names.read_keys(gguf)
    table = names.tensors(gguf)
    return config, {rename(stored, table) or stored: tensor for stored, tensor in gguf.tensors.items()}
