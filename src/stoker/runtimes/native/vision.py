"""A checkpoint's vision encoder. It is checked at start-up, but packed and mapped only for the first image."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import MAX_WINDOWED_SPAN, Device, Program
from stoker.errors import ModelError
from stoker.models.checkpoint import VISION, Checkpoint
from stoker.models.families import VISION_CONFIGS
from stoker.runtimes.base import Vision
from stoker.runtimes.native.architectures.siglip import Siglip
from stoker.runtimes.native.layers.encoder import EncoderBuilder
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import WeightPlan


class VisionModel:
    def __init__(self, checkpoint: Checkpoint, device: Device, weights: str | None, width: int) -> None:
        """`width` is the text model's hidden size."""
        tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(f"{VISION}.")}
        part = replace(checkpoint, config=checkpoint.config[VISION], tensors=tensors)
        config = part.parse_config(VISION_CONFIGS[part.config["model_type"]])
        siglip = config.vision_config
        self.info = Vision(
            tile_shape=(siglip.num_channels, siglip.image_size, siglip.image_size),
            tile_tokens=(siglip.grid_size // config.merge_size) ** 2,
            bidirectional=config.bidirectional,
        )
        if config.bidirectional and self.info.tile_tokens > MAX_WINDOWED_SPAN:
            raise ModelError(f"{part.config_file}: mm_tokens_per_image must be at most {MAX_WINDOWED_SPAN}")

        def build(parameters: Parameters, program: Program) -> Siglip:
            return Siglip(config, EncoderBuilder(siglip, parameters, program), width)

        # A vision encoder is compute-bound, so four bits would cost accuracy and gain little.
        self._plan = WeightPlan(part, device, build, "q8" if weights == "q4" else weights)
        self.identity = (self._plan.weights_digest, config)  # for the fingerprint

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        if tile.shape != self.info.tile_shape:
            raise ValueError(f"a tile has the shape {tile.shape}, but the model takes {self.info.tile_shape}")
        return self._model.encode_tile(tile)

    @cached_property
    def _model(self) -> Siglip:
        return self._plan.build()
