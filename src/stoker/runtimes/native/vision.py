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
        self._encoder: Encoder | None = None

    @cached_property
    def _weights(self) -> NDArray[np.uint8]:
        return self._plan.map_weights()

    def _new_encoder(self) -> Encoder:
        cpu, graph = self._plan.cpu, self._plan.graph
        return Encoder(cpu, graph, cpu.compile(graph, self._weights))

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        if not self.info.tokens_of(tile.shape):
            raise ValueError(f"a tile has the shape {tile.shape}, which the model does not take")
        encoder = self._encoder or self._new_encoder()
        # A program keeps the buffers of its largest run, which for a tile of any size can be hundreds of megabytes.
        self._encoder = None if self.info.any_size else encoder
        embeds = self._plan.model(encoder, tile).copy()
        self._plan.check_pack()
        return embeds
