"""SigLIP's graph, and the connectors that turn each square of patches into one token for the text model."""

import math

import numpy as np
from numpy.typing import NDArray

from stoker.models.checkpoint import CONNECTOR, VISION_ENCODER
from stoker.models.families.siglip import MultimodalConfig, SiglipConfig
from stoker.runtimes.native.layers.encoder import EncoderBuilder


class Siglip:
    def __init__(self, config: MultimodalConfig, encoder: EncoderBuilder[SiglipConfig], width: int) -> None:
        """`width` is the text model's hidden size."""
        self._config = config
        self._encoder = encoder
        self._features = _build_encoder(encoder)
        encoder.program.begin_section()
        self._tokens = _build_connector(config, encoder, width)
        for result in (self._features, self._tokens):
            encoder.program.retain(result)

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        config, run = self._config, self._encoder.run
        side, patch = config.vision_config.grid_size, config.vision_config.patch_size
        square = config.merge_size
        pixels = tile[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch)
        features = run(self._features, range(side**2), [pixels.transpose(1, 3, 0, 2, 4).reshape(side**2, -1)])
        count = side // square
        squares = features.reshape(count, square, count, square, -1).swapaxes(1, 2).reshape(count**2, square**2, -1)
        squares = squares.copy()  # the next run overwrites the features
        merged = squares.reshape(count**2, -1) if config.connector == "pixel_shuffle" else squares.mean(axis=1)
        return run(self._tokens, range(count**2), [merged]).copy()


def _build_encoder(encoder: EncoderBuilder[SiglipConfig]) -> int:
    """Each patch is given its position as a token id, to look up its position embedding."""
    config, parameters, program = encoder.config, encoder.parameters, encoder.program
    hidden = config.hidden_size
    patch = (config.num_channels, config.patch_size, config.patch_size)
    positions = parameters.linear(
        f"{VISION_ENCODER}.embeddings.position_embedding", config.grid_size**2, hidden, role="unrounded"
    )
    patches = parameters.convolution(f"{VISION_ENCODER}.embeddings.patch_embedding", hidden, patch)
    x = program.add_linear(program.embed(positions), encoder.input_embeds(math.prod(patch)), patches)
    for index in range(config.num_hidden_layers):
        layer = f"{VISION_ENCODER}.encoder.layers.{index}"
        normed = encoder.norm(x, f"{layer}.layer_norm1")
        attended = encoder.attend(normed, *(f"{layer}.self_attn.{name}_proj" for name in "qkv"))
        x = encoder.add_output(x, attended, f"{layer}.self_attn.out_proj")
        normed = encoder.norm(x, f"{layer}.layer_norm2")
        x = encoder.add_mlp(x, normed, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2")
    parameters.ignore_module(f"{VISION_ENCODER}.head")  # SigLIP's own pooling, which no connector reads
    return encoder.norm(x, f"{VISION_ENCODER}.post_layernorm")


def _build_connector(config: MultimodalConfig, encoder: EncoderBuilder[SiglipConfig], width: int) -> int:
    parameters, program, hidden = encoder.parameters, encoder.program, encoder.config.hidden_size
    if config.connector == "pixel_shuffle":
        merged = hidden * config.merge_size**2
        matrix = parameters.linear(f"{CONNECTOR}.modality_projection.proj", width, merged)
        return program.linear(encoder.input_embeds(merged), [matrix])[0]
    weight = parameters.array(f"{CONNECTOR}.mm_soft_emb_norm.weight", hidden) + np.float32(1)
    normed = program.rms_norm(encoder.input_embeds(hidden), weight, encoder.config.layer_norm_eps)
    return program.linear(normed, [parameters.transposed(f"{CONNECTOR}.mm_input_projection_weight", width, hidden)])[0]
