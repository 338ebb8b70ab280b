"""SigLIP. SmolVLM concatenates a square of its patches into one token, and Gemma 3 takes their mean."""

import math
from collections.abc import Callable

import numpy as np

from stoker.graph.graph import Graph
from stoker.graph.operations import Floats
from stoker.models.families.vision.config import CONNECTOR, VISION_ENCODER
from stoker.models.families.vision.siglip import SiglipConfig, SiglipMultimodalConfig
from stoker.portable_math import mean_rows
from stoker.runtimes.native.layers.encoder import Encoder, EncoderBuilder
from stoker.runtimes.native.layers.patches import Encode, cut_patches
from stoker.runtimes.native.weights.parameters import Parameters


def build_idefics3(config: SiglipMultimodalConfig, params: Parameters, graph: Graph) -> Encode:
    model = EncoderBuilder(config.vision_config, params, graph)
    features = _encoder(model)
    graph.begin_section()
    merged = model.config.hidden_size * config.merge_size**2
    matrix = params.linear(f"{CONNECTOR}.modality_projection.proj", config.text_config.hidden_size, merged)
    (embeds,) = graph.linear(model.input_embeds(merged), [matrix])
    return _runner(config, graph, features, embeds, lambda squares: squares.reshape(len(squares), -1))


def build_gemma3(config: SiglipMultimodalConfig, params: Parameters, graph: Graph) -> Encode:
    model, hidden = EncoderBuilder(config.vision_config, params, graph), config.vision_config.hidden_size
    features = _encoder(model)
    graph.begin_section()
    weight = params.array(f"{CONNECTOR}.mm_soft_emb_norm.weight", hidden)
    weight = weight if params.is_gguf else weight + np.float32(1)  # GGUF files include the offset.
    normed = graph.rms_norm(model.input_embeds(hidden), weight, model.config.layer_norm_eps)
    matrix = params.transposed(f"{CONNECTOR}.mm_input_projection_weight", config.text_config.hidden_size, hidden)
    (embeds,) = graph.linear(normed, [matrix])
    return _runner(config, graph, features, embeds, lambda squares: mean_rows(squares.swapaxes(0, 1)))


def _encoder(model: EncoderBuilder[SiglipConfig]) -> int:
    """Each patch's token id is its position."""
    config, params, graph = model.config, model.params, model.graph
    hidden = config.hidden_size
    patch = (config.num_channels, config.patch_size, config.patch_size)
    module = f"{VISION_ENCODER}.embeddings"
    positions = params.linear(f"{module}.position_embedding", config.grid_size**2, hidden, role="unquantized")
    patches = params.convolution(f"{module}.patch_embedding", hidden, patch)
    x = graph.add_linear(graph.embed(positions), model.input_embeds(math.prod(patch)), patches)
    for index in range(config.num_hidden_layers):
        layer = f"{VISION_ENCODER}.encoder.layers.{index}"
        normed = model.norm(x, f"{layer}.layer_norm1")
        attended = model.attend(normed, *(f"{layer}.self_attn.{name}_proj" for name in "qkv"))
        x = model.add_output(x, attended, f"{layer}.self_attn.out_proj")
        normed = model.norm(x, f"{layer}.layer_norm2")
        x = model.add_mlp(x, normed, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2")
    params.ignore_module(f"{VISION_ENCODER}.head")  # SigLIP's own pooling, which no connector reads
    return model.norm(x, f"{VISION_ENCODER}.post_layernorm")


def _runner(
    config: SiglipMultimodalConfig, graph: Graph, features: int, embeds: int, merge: Callable[[Floats], Floats]
) -> Encode:
    """`merge` takes the features as [token, patch, dimension]."""
    graph.mark_output(features)
    graph.mark_output(embeds)
    side, patch, square = config.vision_config.grid_size, config.vision_config.patch_size, config.merge_size
    count = side // square

    def encode(encoder: Encoder, tile: Floats) -> Floats:
        rows = encoder.run(features, range(side**2), [cut_patches(tile[:, : side * patch, : side * patch], patch)])
        squares = rows.reshape(count, square, count, square, -1).swapaxes(1, 2).reshape(count**2, square**2, -1)
        return encoder.run(embeds, range(count**2), [merge(squares.copy())])

    return encode
