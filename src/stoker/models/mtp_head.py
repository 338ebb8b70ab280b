"""Finds a multi-token prediction (MTP) head that is stored apart from its model, and joins it to the model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS, MTP_HEADS
from stoker.models.families.config import DecoderConfig
from stoker.models.formats.gguf.checkpoint import read_gguf
from stoker.models.formats.gguf.translation import named_tensors
from stoker.models.formats.safetensors import holds_safetensors, read_safetensors
from stoker.models.tensors import TensorInfo

_PREFIX = "mtp."


def is_mtp_head(checkpoint: Checkpoint) -> bool:
    """A head either has an architecture of its own, or is a model's GGUF file without the model's layers."""
    if checkpoint.model_type in MTP_HEADS:
        return True
    has_layers = any(name.startswith("blk.0.") for name in checkpoint.tensors)
    return checkpoint.format == "gguf" and not has_layers and bool(_mtp_tensors(checkpoint))


def mtp_head_path(model: Checkpoint, speculate: str) -> Path | None:
    """Returns the separate head that this mode of speculation would use. It does not use the network."""
    family = DECODERS.get(model.model_type)
    if speculate not in (family.config if family else DecoderConfig).mtp_modes or _mtp_tensors(model):
        return None
    if model.mtp_file or model.format == "gguf" or not family or not (suffix := family.mtp_head_suffix):
        return model.mtp_file
    with suppress(OSError, ValueError):
        folder = Path(f"{model.path}{suffix}")
        if model.path.parent.name == "snapshots":  # In the Hugging Face cache, the two repositories lie side by side.
            repository = Path(f"{model.path.parents[1]}{suffix}")
            folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        if holds_safetensors(folder):
            return folder
    return None


def open_mtp_head(path: Path, model: Checkpoint) -> Checkpoint:
    """Returns the head with only the tensors that `model` lacks, each named `mtp.*`. A graph checks their shapes."""
    try:
        head = read_safetensors(path) if path.is_dir() else read_gguf(path)
    except OSError as error:
        raise ModelError(f"{error.filename or path} cannot be read: {error.strerror}") from None
    if head.unsupported:
        raise ModelError(head.unsupported)
    if not is_mtp_head(head):
        raise ModelError("it is not an MTP head")
    if (head.format == "gguf") != (model.format == "gguf"):
        raise ModelError("either both must be GGUF files, or neither")
    for key in ("vocab_size", *(() if head.model_type in MTP_HEADS else ("model_type",))):
        if (its := getattr(head, key)) != (wanted := getattr(model, key)):
            raise ModelError(f"its {key} is {its}, but the model's is {wanted}")
    if head.model_type in MTP_HEADS:
        return replace(head, tensors={_PREFIX + name: tensor for name, tensor in named_tensors(head).items()})
    return replace(head, tensors=_mtp_tensors(head))  # The rest are copies of the model's embedding and output head.


def with_mtp_head(model: Checkpoint, head: Checkpoint) -> Checkpoint:
    return replace(model, tensors=model.tensors | head.tensors, weight_files=model.weight_files + head.weight_files)


def naming_mtp_head(model: Checkpoint, path: Path) -> Checkpoint:
    """Makes the head at `path` replace any that the model holds, or that lies beside it."""
    own = {tensor.name for tensor in _mtp_tensors(model).values()}
    tensors = {name: tensor for name, tensor in model.tensors.items() if tensor.name not in own}
    return replace(model, tensors=tensors, mtp_file=path)


def _mtp_tensors(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    if checkpoint.unsupported or checkpoint.model_type not in DECODERS:
        return {}
    return {name: tensor for name, tensor in named_tensors(checkpoint).items() if name.startswith(_PREFIX)}
