"""Recognizes a LoRA adapter by its files, and reads what they say about its model. It needs no numpy."""

import fnmatch
import struct
from collections.abc import Collection
from pathlib import Path

from stoker.errors import ModelError
from stoker.models.checkpoint import read_json

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_PICKLE = "adapter_model.bin"

# llama.cpp's converter writes this string value right after the architecture.
_GGUF_MARK = b"general.type" + struct.pack("<IQ", 8, len(b"adapter")) + b"adapter"
_GGUF_START_BYTES = 4096


def is_peft_adapter(files: Collection[str]) -> bool:
    """A folder that also holds a model's weights is not one, since those may or may not be the adapter's base."""
    has_adapter = PEFT_CONFIG in files and (PEFT_WEIGHTS in files or PEFT_PICKLE in files)
    return has_adapter and not fnmatch.filter(files, "model*.safetensors")


def is_adapter(path: Path) -> bool:
    try:
        if path.is_dir():
            return is_peft_adapter([file.name for file in path.iterdir()])
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return _GGUF_MARK in stream.read(_GGUF_START_BYTES)
    except OSError:  # Opening it as a model reports this.
        return False


def check_not_beside_adapter(path: Path) -> None:
    """People name one of an adapter's files, or a Trainer's output folder, which holds only checkpoints."""
    if path.name in (PEFT_CONFIG, PEFT_WEIGHTS, PEFT_PICKLE):
        raise ModelError(f"{path} is a part of a LoRA adapter; name its folder, {path.parent}")
    checkpoints = [file.parent.name for file in path.glob(f"checkpoint-*/{PEFT_CONFIG}")]
    if checkpoints and not any(path.glob("*config.json")) and not any(path.glob("*.gguf")):
        last = max(checkpoints, key=lambda name: (len(name), name))
        raise ModelError(f"{path} holds checkpoints of a LoRA adapter; name one, such as {path / last}")


def base_model_of(adapter: Path) -> tuple[str, str | None]:
    """Returns the name and revision of the model that the adapter was trained on. The name may be empty."""
    if adapter.is_dir():
        config = read_json(adapter / PEFT_CONFIG)
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
    else:
        from stoker.models.formats.gguf.checkpoint import read_header

        name, revision = read_header(adapter)[0].get("general.base_model.0.repo_url"), None
    return name if isinstance(name, str) else "", revision if isinstance(revision, str) else None
