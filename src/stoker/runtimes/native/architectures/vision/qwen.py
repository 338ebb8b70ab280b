"""The vision encoder of Qwen3-VL and Qwen3.5. A token's row holds its embedding, and then its deepstack embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.graph.operations import Floats
from stoker.models.families.vision.config import VISION_ENCODER, PatchRope
from stoker.models.families.vision.qwen import Qwen3VLConfig, QwenVisionConfig
from stoker.runtimes.native.layers.encoder import Encoder, EncoderBuilder
from stoker.runtimes.native.layers.patches import Encode, add_lookup, add_patch_rope, cut_patches, patch_positions
from stoker.runtimes.native.weights.parameters import Parameters


def build(config: Qwen3VLConfig, params: Parameters, graph: Graph) -> Encode:
    vision = config.vision_config
    model = EncoderBuilder(vision, params, graph)
    features = _encoder(model)
    graph.begin_section()
    embeds = _mergers(model, config.text_config.hidden_size)
    count, patch, merge = vision.num_position_embeddings, vision.patch_size, vision.spatial_merge_size
    table = params.linear(f"{VISION_ENCODER}.pos_embed", count, vision.hidden_size, role="unquantized")
    lookup = add_lookup(graph, table)

    def encode(encoder: Encoder, tile: Floats) -> Floats:
        patches, positions = cut_patches(tile, patch, merge), patch_positions(tile, patch, merge)
        grid = lookup(encoder, np.arange(count, dtype=np.int32)).reshape(math.isqrt(count), math.isqrt(count), -1)
        inputs = np.hstack([_interpolated(grid, positions), patches])
        encoder.run(features[0], [0] * len(inputs), [inputs], positions=positions)
        tokens = len(inputs) // merge**2
        return encoder.run(embeds, [0] * tokens, [np.hstack([encoder.read(x).reshape(tokens, -1) for x in features])])

    return encode


def _interpolated(grid: Floats, positions: NDArray[np.int32]) -> Floats:
    """Resamples the grid linearly along each axis, so that its corners fall on the corner patches."""
    for axis, last in enumerate(positions.max(axis=0).tolist()):
        side = grid.shape[axis]
        before, remainder = np.divmod(np.arange(last + 1) * (side - 1), max(last, 1))
        share = np.expand_dims((remainder / max(last, 1)).astype(np.float32), (1 - axis, 2))
        grid = grid.take(before, axis) * (1 - share) + grid.take(np.minimum(before + 1, side - 1), axis) * share
    return grid[positions[:, 0], positions[:, 1]]


def _encoder(model: EncoderBuilder[QwenVisionConfig]) -> list[int]:
    """Returns the last layer's normalized output, and then the output of each deepstack layer."""
    config, graph = model.config, model.graph
    theta = (config.rope_parameters or PatchRope()).rope_theta or 10_000
    rope = add_patch_rope(graph, config.head_size, theta, axes=(0, 1))
    x = _embeddings(model)
    deepstack = []
    for index in range(config.num_hidden_layers):
        layer = f"{VISION_ENCODER}.blocks.{index}"
        q, k, v = model.project_fused(model.norm(x, f"{layer}.norm1"), f"{layer}.attn.qkv")
        x = model.add_output(x, model.attention(q, k, v, rope=rope), f"{layer}.attn.proj")
        x = model.add_mlp(x, model.norm(x, f"{layer}.norm2"), f"{layer}.mlp.linear_fc1", f"{layer}.mlp.linear_fc2")
        if index in config.deepstack_visual_indexes:
            copy = graph.concat([(x, 0, config.hidden_size)])  # The next layer adds to `x` in place.
            graph.mark_output(copy)
            deepstack.append(copy)
    graph.mark_output(normed := model.norm(x, f"{VISION_ENCODER}.merger.norm"))
    return [normed, *deepstack]


def _embeddings(model: EncoderBuilder[QwenVisionConfig]) -> int:
    """A row holds a position's embedding and a patch. The model is made for video, so an image is repeated in time."""
    config, params, graph = model.config, model.params, model.graph
    hidden, channels, size = config.hidden_size, config.in_channels, config.patch_size
    module, area = f"{VISION_ENCODER}.patch_embed", size**2
    inputs = model.input_embeds(hidden + channels * area)
    x = graph.concat([(inputs, 0, hidden)])
    if params.is_gguf:  # The converter stores each frame's weights apart.
        patches = graph.concat([(inputs, hidden, channels * area)])
        for name in ("proj", "second_frame"):
            x = graph.add_linear(x, patches, params.convolution(f"{module}.{name}", hidden, (channels, size, size)))
        return x
    frames = config.temporal_patch_size
    matrix = params.convolution(f"{module}.proj", hidden, (channels, frames, size, size))
    parts = [(inputs, hidden + channel * area, area) for channel in range(channels) for _ in range(frames)]
    return graph.add_linear(x, graph.concat(parts), matrix)


def _mergers(model: EncoderBuilder[QwenVisionConfig], width: int) -> int:
    """Each merger is an MLP over the concatenated patches of a token."""
    config, params, graph = model.config, model.params, model.graph
    merged = config.hidden_size * config.spatial_merge_size**2
    names = ["merger", *(f"deepstack_merger_list.{index}" for index in range(len(config.deepstack_visual_indexes)))]
    inputs = model.input_embeds(len(names) * merged)
    outputs = []
    for index, name in enumerate(names):
        module = f"{VISION_ENCODER}.{name}"
        x = graph.concat([(inputs, index * merged, merged)])
        if index:
            weight, bias = (params.array(f"{module}.norm.{kind}", merged) for kind in ("weight", "bias"))
            x = graph.layer_norm(x, weight, bias, config.layer_norm_eps)
        (x,) = graph.linear(x, [params.linear(f"{module}.linear_fc1", merged, merged)], "erf_gelu")
        outputs += graph.linear(x, [params.linear(f"{module}.linear_fc2", width, merged)])
    graph.mark_output(embeds := graph.concat([(output, 0, width) for output in outputs]))
    return embeds
