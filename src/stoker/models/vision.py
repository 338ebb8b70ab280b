"""Finds a checkpoint's vision encoder, among its own tensors or in a GGUF projector."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS, VISION_CONFIGS
from stoker.models.families.vision.config import VISION, MultimodalConfig
from stoker.models.formats.gguf.projector import read_projector

_DEFAULTED_KEYS = ("hidden_size", "use_bidirectional_attention")  # Each family has its own defaults for them.


class VisionPart(NamedTuple):
    checkpoint: Checkpoint  # only the encoder's and the connector's tensors, with the multimodal config
    config: MultimodalConfig


def read_vision(checkpoint: Checkpoint) -> VisionPart | None:
    """Returns None for a text-only model. ModelError says why an encoder cannot be used."""
    has_encoder = checkpoint.projector or VISION in checkpoint.config
    if not has_encoder or checkpoint.unsupported or checkpoint.model_type not in DECODERS:
        return None
    parsed = checkpoint.parse_config(DECODERS[checkpoint.model_type].config)
    text = checkpoint.config | {key: getattr(parsed, key, None) for key in _DEFAULTED_KEYS}
    if checkpoint.projector:
        part = read_projector(checkpoint, checkpoint.projector, text)
    else:
        tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(f"{VISION}.")}
        part = replace(checkpoint, config=checkpoint.config[VISION] | {"text_config": text}, tensors=tensors)
    return VisionPart(part, part.parse_config(VISION_CONFIGS[part.model_type]))


def usable_vision(checkpoint: Checkpoint) -> VisionPart | None:
    """Leaves it to the loader to say why an encoder cannot be used."""
    with suppress(ModelError):
        return read_vision(checkpoint)
    return None
