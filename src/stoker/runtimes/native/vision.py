"""The SigLIP vision encoder and its connectors. It is checked at start-up, but packed only for the first image."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import MAX_WINDOWED_SPAN
from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import CONNECTOR, VISION, VISION_CONFIGS, VISION_ENCODER
from stoker.models.families.config import MultimodalConfig, SiglipConfig
from stoker.portable_math import mean_rows
from stoker.runtimes.base import Vision
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.layers.encoder import Encoder, EncoderBuilder
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import WeightPlan


class VisionModel:
    def __init__(self, checkpoint: Checkpoint, cpu: CpuBackend, weights: str | None, width: int) -> None:
        """`width` is the text model's hidden size."""
        tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(f"{VISION}.")}
        part = replace(checkpoint, config=checkpoint.config[VISION], tensors=tensors)
        self._config = config = part.parse_config(VISION_CONFIGS[part.model_type])
        vision = config.vision_config
        self.info = Vision(
            tile_shape=(vision.num_channels, vision.image_size, vision.image_size),
            tile_tokens=(vision.grid_size // config.merge_size) ** 2,
            bidirectional=config.bidirectional,
        )
        if config.bidirectional and self.info.tile_tokens > MAX_WINDOWED_SPAN:
            raise ModelError(f"{part.config_file}: mm_tokens_per_image must be at most {MAX_WINDOWED_SPAN}")

        def build(params: Parameters, graph: Graph) -> tuple[int, int]:
            encoder = EncoderBuilder(vision, params, graph)
            features = _build_encoder(encoder)
            graph.begin_section()
            embeds = _build_connector(config, encoder, width)
            graph.mark_output(features)
            graph.mark_output(embeds)
            return features, embeds

        # A vision encoder is compute-bound, so four bits would cost accuracy and gain little.
        self._plan = WeightPlan(part, cpu, build, "q8" if weights == "q4" else weights)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._plan.cpu, self._plan.graph, self._plan.compile())

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        if tile.shape != self.info.tile_shape:
            raise ValueError(f"a tile has the shape {tile.shape}, but the model takes {self.info.tile_shape}")
        config = self._config
        encoder = self._encoder
        features_buffer, embeds_buffer = self._plan.model
        side, patch = config.vision_config.grid_size, config.vision_config.patch_size
        square = config.merge_size
        pixels = tile[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch)
        patches = pixels.transpose(1, 3, 0, 2, 4).reshape(side**2, -1)
        features = encoder.run(features_buffer, range(side**2), [patches])
        count = side // square
        squares = features.reshape(count, square, count, square, -1).swapaxes(1, 2).reshape(count**2, square**2, -1)
        squares = squares.copy()  # the next run overwrites the features
        shuffles = config.connector == "pixel_shuffle"
        merged = squares.reshape(count**2, -1) if shuffles else mean_rows(squares.swapaxes(0, 1))
        embeds = encoder.run(embeds_buffer, range(count**2), [merged]).copy()
        self._plan.check_pack()
        return embeds


def _build_encoder(encoder: EncoderBuilder[SiglipConfig]) -> int:
    """Each patch's token id is its position."""
    config, params, graph = encoder.config, encoder.params, encoder.graph
    hidden = config.hidden_size
    patch = (config.num_channels, config.patch_size, config.patch_size)
    module = f"{VISION_ENCODER}.embeddings"
    positions = params.linear(f"{module}.position_embedding", config.grid_size**2, hidden, role="unquantized")
    patches = params.convolution(f"{module}.patch_embedding", hidden, patch)
    x = graph.add_linear(graph.embed(positions), encoder.input_embeds(math.prod(patch)), patches)
    for index in range(config.num_hidden_layers):
        layer = f"{VISION_ENCODER}.encoder.layers.{index}"
        normed = encoder.norm(x, f"{layer}.layer_norm1")
        attended = encoder.attend(normed, *(f"{layer}.self_attn.{name}_proj" for name in "qkv"))
        x = encoder.add_output(x, attended, f"{layer}.self_attn.out_proj")
        normed = encoder.norm(x, f"{layer}.layer_norm2")
        x = encoder.add_mlp(x, normed, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2")
    params.ignore_module(f"{VISION_ENCODER}.head")  # SigLIP's own pooling, which no connector reads
    return encoder.norm(x, f"{VISION_ENCODER}.post_layernorm")


def _build_connector(config: MultimodalConfig, encoder: EncoderBuilder[SiglipConfig], width: int) -> int:
    params, graph, hidden = encoder.params, encoder.graph, encoder.config.hidden_size
    if config.connector == "pixel_shuffle":
        merged = hidden * config.merge_size**2
        matrix = params.linear(f"{CONNECTOR}.modality_projection.proj", width, merged)
        return graph.linear(encoder.input_embeds(merged), [matrix])[0]
    weight = params.array(f"{CONNECTOR}.mm_soft_emb_norm.weight", hidden) + np.float32(1)
    normed = graph.rms_norm(encoder.input_embeds(hidden), weight, encoder.config.layer_norm_eps)
    return graph.linear(normed, [params.transposed(f"{CONNECTOR}.mm_input_projection_weight", width, hidden)])[0]
