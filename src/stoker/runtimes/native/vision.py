"""Runs a model's vision encoder. It is checked at start-up, but packed only for the first image."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.models.vision import VisionPart
from stoker.runtimes.base import Vision
from stoker.runtimes.native.architectures import find_graph
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.layers.encoder import Encoder
from stoker.runtimes.native.layers.patches import Encode
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import WeightPlan


class VisionModel:
    def __init__(self, part: VisionPart, cpu: CpuBackend, weights: str | None) -> None:
        self.config = config = part.config
        self.files = part.checkpoint.weight_files
        self.info = Vision(
            tile_shape=config.tile_shape,
            tile_tokens=config.tile_tokens,
            bidirectional=config.bidirectional,
            any_size=config.any_size,
            mrope=bool(config.rope_axes(1)),
        )

        def build(params: Parameters, graph: Graph) -> Encode:
            encode: Encode = find_graph(config.graph)(config, params, graph)
            return encode

        # A vision encoder is compute-bound, so four bits would cost accuracy and gain little.
        self._plan = WeightPlan(part.checkpoint, cpu, build, "q8" if weights == "q4" else weights)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._plan.cpu, self._plan.graph, self._plan.compile())

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        if not self.info.tokens_of(tile.shape):
            raise ValueError(f"a tile has the shape {tile.shape}, which the model does not take")
        embeds = self._plan.model(self._encoder, tile).copy()
        self._plan.check_pack()
        return embeds
