"""A multimodal checkpoint's vision tower. It is checked at the start, but packed and mapped for the first picture."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import MAX_WINDOWED_SPAN, Device, Program
from stoker.errors import ModelError
from stoker.models.checkpoint import VISION, Checkpoint
from stoker.runtimes.base import Vision
from stoker.runtimes.native.architectures import TOWERS
from stoker.runtimes.native.architectures.siglip import Siglip
from stoker.runtimes.native.layers.encoder import Encoder
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import Plan


class Tower:
    def __init__(self, checkpoint: Checkpoint, device: Device, weights: str | None, width: int) -> None:
        """`width` is that of the text model."""
        tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(f"{VISION}.")}
        half = replace(checkpoint, config=checkpoint.config[VISION], tensors=tensors)
        config = half.settings(TOWERS[half.config["model_type"]])
        tower = config.vision_config
        self.vision = Vision(
            tile_shape=(tower.num_channels, tower.image_size, tower.image_size),
            tile_tokens=(tower.side // config.square) ** 2,
            bidirectional=config.bidirectional,
        )
        if config.bidirectional and self.vision.tile_tokens > MAX_WINDOWED_SPAN:
            raise ModelError(f"{half.config_file}: mm_tokens_per_image must be at most {MAX_WINDOWED_SPAN}")

        def describe(parameters: Parameters, program: Program) -> Siglip:
            return Siglip(config, Encoder(tower, parameters, program), width)

        # A tower is bound by arithmetic, so four bits would cost accuracy and gain little.
        self._plan = Plan(half, device, describe, "q8" if weights == "q4" else weights)
        self.identity = (self._plan.identity, config)

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        if tile.shape != self.vision.tile_shape:
            raise ValueError(f"a tile has the shape {tile.shape}, but the model takes {self.vision.tile_shape}")
        return self._model.encode_tile(tile)

    @cached_property
    def _model(self) -> Siglip:
        return self._plan.build()
