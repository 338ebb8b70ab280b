"""Gemma 4's vision encoder, whose layers are like its text model's, and the projection of its unified models."""

import math
from collections.abc import Sequence

import numpy as np

from stoker.graph.graph import Graph
from stoker.graph.operations import Floats
from stoker.models.families.vision.config import CONNECTOR, VISION_ENCODER, PatchRope
from stoker.models.families.vision.gemma4 import (
    Gemma4MultimodalConfig,
    Gemma4UnifiedMultimodalConfig,
    Gemma4VisionConfig,
)
from stoker.portable_math import mean_rows
from stoker.runtimes.native.layers.encoder import Encoder
from stoker.runtimes.native.layers.patches import Encode, add_lookup, add_patch_rope, cut_patches, patch_positions
from stoker.runtimes.native.weights.packing import Role
from stoker.runtimes.native.weights.parameters import Parameters

# The model's RoPE pairs dimensions within each half of a head, and the kernel pairs the two halves.
_ROPE_QUARTERS = (0, 2, 1, 3)
_LAYER_NORM_EPS = 1e-5


def build(config: Gemma4MultimodalConfig, params: Parameters, graph: Graph) -> Encode:
    vision = config.vision_config
    hidden, patch, merge = vision.hidden_size, vision.patch_size, vision.pooling_kernel_size
    module, count = f"{VISION_ENCODER}.patch_embedder", vision.position_embedding_size
    x, patches = _inputs(graph, hidden, 3 * patch**2)
    kernel = (3, patch, patch) if params.is_gguf else (3 * patch**2,)
    x = graph.add_linear(x, patches, params.convolution(f"{module}.input_proj", hidden, kernel))
    graph.mark_output(features := _layers(vision, params, graph, x))
    graph.begin_section()
    embeds = _project(config, params, graph, graph.input_embeds(graph.zeros(hidden)))
    lookup = add_lookup(graph, params.table(f"{module}.position_embedding_table", 2, count, hidden))
    std = [params.array(f"{VISION_ENCODER}.std_{name}", hidden) for name in ("bias", "scale") if vision.standardize]
    channels_last = not params.is_gguf  # The converter reorders each patch's columns.

    def encode(encoder: Encoder, tile: Floats) -> Floats:
        positions = patch_positions(tile, patch, merge)
        places = lookup(encoder, positions[:, 1]) + lookup(encoder, count + positions[:, 0])
        pixels = 2 * (cut_patches(tile, patch, merge, channels_last=channels_last) - np.float32(0.5))
        rows = encoder.run(features, [0] * len(pixels), [np.hstack([places, pixels])], positions=positions)
        pooled = mean_rows(rows.reshape(-1, merge**2, hidden).swapaxes(0, 1)) * np.float32(math.sqrt(hidden))
        return encoder.run(embeds, [0] * len(pooled), [(pooled - std[0]) * std[1] if std else pooled])

    return encode


class _Attention:
    """Pads each head with zeros before its norm, because that kernel also needs a multiple of 16."""

    def __init__(self, config: Gemma4VisionConfig, graph: Graph) -> None:
        self._graph = graph
        self._epsilon = config.rms_norm_eps
        self._size = config.head_dim
        self._padded = self._size + -self._size % 16
        self._cache = graph.kv_cache(config.num_attention_heads, self._padded, 16)
        theta = (config.rope_parameters or PatchRope()).rope_theta or 100
        self._rope = add_patch_rope(graph, self._size, theta, axes=(1, 0))

    def normalize(self, x: int, weight: Floats, quarters: Sequence[int] = range(4)) -> int:
        """Returns padded heads, with their `quarters` in that order."""
        graph, size, padding = self._graph, self._size, self._padded - self._size
        zeros = [(graph.zeros(padding), 0, padding)] if padding else []
        parts = []
        for head in range(self._cache.heads):
            parts += [(x, head * size + quarter * size // 4, size // 4) for quarter in quarters] + zeros
        share = size / self._padded  # The weight and epsilon make up for the zeros in the mean.
        weight = weight.reshape(4, -1).take(quarters, 0).ravel() * np.float32(math.sqrt(share))
        return graph.rms_norm(graph.concat(parts), np.pad(weight, (0, padding)), self._epsilon * share)

    def attend(self, q: int, k: int, v: int) -> int:
        graph = self._graph
        graph.store_kv(self._cache, graph.rope(k, self._rope, self._padded), v)
        attended = graph.attention(self._cache, graph.rope(q, self._rope, self._padded), 1)
        return graph.concat([(attended, head * self._padded, self._size) for head in range(self._cache.heads)])


def _layers(config: Gemma4VisionConfig, params: Parameters, graph: Graph, x: int) -> int:
    hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    width, epsilon = config.num_attention_heads * size, config.rms_norm_eps
    attention = _Attention(config, graph)

    def norm(x: int, module: str) -> int:
        return graph.rms_norm(x, params.array(f"{module}.weight", hidden), epsilon)

    def clip(x: int, bounds: str) -> int:
        if not config.use_clipped_linears:
            return x
        return graph.clamp(x, *(float(params.array(f"{bounds}_{end}")) for end in ("min", "max")))

    def linear(x: int, module: str, rows: int, role: Role = "other") -> int:
        matrix = params.linear(f"{module}.linear", rows, graph.buffers[x].width, role=role)
        return clip(graph.linear(clip(x, f"{module}.input"), [matrix])[0], f"{module}.output")

    def heads_to_rotate(x: int, module: str) -> int:
        weight = params.array(f"{module}_norm.weight", size)
        return attention.normalize(linear(x, f"{module}_proj", width), weight, _ROPE_QUARTERS)

    for index in range(config.num_hidden_layers):
        layer = f"{VISION_ENCODER}.encoder.layers.{index}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k = (heads_to_rotate(normed, f"{layer}.self_attn.{name}") for name in "qk")
        v = linear(normed, f"{layer}.self_attn.v_proj", width, "encoder_value")
        attended = attention.attend(q, k, attention.normalize(v, np.ones(size, np.float32)))
        update = linear(attended, f"{layer}.self_attn.o_proj", hidden)
        x = graph.pointwise(norm(update, f"{layer}.post_attention_layernorm"), plus=x)
        normed = norm(x, f"{layer}.pre_feedforward_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{name}_proj", inner) for name in ("gate", "up"))
        update = linear(graph.pointwise(gate, activation="gelu", times=up), f"{layer}.mlp.down_proj", hidden, "down")
        x = graph.pointwise(norm(update, f"{layer}.post_feedforward_layernorm"), plus=x)
    return x


def build_unified(config: Gemma4UnifiedMultimodalConfig, params: Parameters, graph: Graph) -> Encode:
    hidden, count = config.vision_config.mm_embed_dim, config.vision_config.mm_posemb_size
    side, area = config.tile_shape[1], math.prod(config.tile_shape)

    def norm(x: int, name: str) -> int:
        width = graph.buffers[x].width
        weight, bias = (params.array(f"{VISION_ENCODER}.{name}.{kind}", width) for kind in ("weight", "bias"))
        return graph.layer_norm(x, weight, bias, _LAYER_NORM_EPS)

    places, patches = _inputs(graph, hidden, area)
    dense = params.linear(f"{VISION_ENCODER}.patch_dense", hidden, area, role="unquantized")
    (x,) = graph.linear(norm(patches, "patch_ln1"), [dense])
    embeds = _project(config, params, graph, norm(graph.pointwise(norm(x, "patch_ln2"), plus=places), "pos_norm"))
    is_gguf = params.is_gguf  # The converter reorders each patch's columns, and swaps the table's first two axes.
    shape = (2, count) if is_gguf else (count, 2)
    lookup = add_lookup(graph, params.table(f"{VISION_ENCODER}.pos_embedding", *shape, hidden))

    def encode(encoder: Encoder, tile: Floats) -> Floats:
        rows, columns = patch_positions(tile, side).T
        across, down = (columns, count + rows) if is_gguf else (2 * columns, 2 * rows + 1)
        inputs = [lookup(encoder, across) + lookup(encoder, down), cut_patches(tile, side, channels_last=not is_gguf)]
        return encoder.run(embeds, [0] * len(rows), [np.hstack(inputs)])

    return encode


def _inputs(graph: Graph, hidden: int, area: int) -> tuple[int, int]:
    """A row of the input holds a position's embedding, and then a patch."""
    inputs = graph.input_embeds(graph.zeros(hidden + area))
    return graph.concat([(inputs, 0, hidden)]), graph.concat([(inputs, hidden, area)])


def _project(
    config: Gemma4MultimodalConfig | Gemma4UnifiedMultimodalConfig, params: Parameters, graph: Graph, x: int
) -> int:
    hidden = graph.buffers[x].width
    normed = graph.rms_norm(x, np.ones(hidden, np.float32), config.vision_config.rms_norm_eps)
    matrix = params.linear(f"{CONNECTOR}.embedding_projection", config.text_config.hidden_size, hidden)
    graph.mark_output(embeds := graph.linear(normed, [matrix])[0])
    return embeds
