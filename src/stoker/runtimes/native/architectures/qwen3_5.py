"""Qwen3.5 and 3.6: gated delta nets between layers of gated attention, and perhaps a multi-token-prediction head."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from stoker._kernels import Weights
from stoker.models.families.config import FULL, LINEAR, DecoderConfig, HeadSize, LayerType, Size
from stoker.models.families.rope import Fraction
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import Blocks
from stoker.runtimes.native.layers.mlp import add_dense

FeedForward = Callable[[Blocks[Any], int, str], int]


class Config(DecoderConfig, kw_only=True):
    known_layer_types = (FULL, LINEAR)
    rotates_partly = True
    norm_offset = 1

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: Fraction = 0.25
    full_attention_interval: Size = 4
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    linear_conv_kernel_dim: Literal[1, 2, 3, 4] = 4
    linear_key_head_dim: HeadSize = 128
    linear_value_head_dim: Annotated[int, Meta(ge=32, le=512, multiple_of=32)] = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    mtp_num_hidden_layers: Literal[0, 1] = 1
    mtp_use_dedicated_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        if not self.attn_output_gate or self.mtp_use_dedicated_embeddings:
            raise ValueError("attn_output_gate must be true, and mtp_use_dedicated_embeddings false")

    def default_layer_type(self, index: int) -> LayerType:
        return LINEAR if (index + 1) % self.full_attention_interval else FULL


def describe(blocks: Blocks[Config], add_feed_forward: FeedForward = add_dense) -> int:
    has_mtp = blocks.options.speculate in ("auto", "mtp") and blocks.parameters.has("mtp.fc.weight")
    x, layers = blocks.embedding(), blocks.config.num_hidden_layers
    for index in range(layers):
        layer = f"model.layers.{index}"
        if blocks.config.layer_type(index) == LINEAR:
            mixed, output = _delta_net(blocks, x, layer)
        else:
            mixed, output = _gated_attention(Attention(blocks, layer, FULL), x)
        x = blocks.add_output(x, mixed, output, last=index == layers - 1 and not has_mtp)
        x = add_feed_forward(blocks, x, layer)
    normed = blocks.norm(x, "model.norm")
    if not has_mtp:
        blocks.parameters.ignore_module("mtp")
        return blocks.logits(normed)
    logits = blocks.logits(blocks.program.gather_rows(normed))
    blocks.predicted = _prediction_head(blocks, normed, add_feed_forward)
    return logits


def _gated_attention(attention: Attention, x: int, first_position: int = 0) -> tuple[int, Weights]:
    program, size, width = attention.blocks.program, attention.size, 2 * attention.q_width
    both, k, v = attention.project(x, q_width=width)  # each head's query, and then its gate
    q, gate = (program.concat([(both, at, size) for at in range(first, width, 2 * size)]) for first in (0, size))
    q, k = attention.normalize(q, "q"), attention.normalize(k, "k")
    attended = attention.attend(q, k, v, first_position=first_position)
    return program.pointwise(gate, activation="sigmoid", times=attended), attention.output()


def _delta_net(blocks: Blocks[Config], x: int, layer: str) -> tuple[int, Weights]:
    config, program, parameters = blocks.config, blocks.program, blocks.parameters
    module, norm, hidden = f"{layer}.linear_attn", f"{layer}.input_layernorm", config.hidden_size
    key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    channels = 2 * key_heads * key_size + heads * size
    mixed, gate, decays, strengths = program.linear(
        blocks.norm(x, norm),
        [
            parameters.linear(f"{module}.in_proj_qkv", channels, hidden, role="value", norm=norm),
            parameters.linear(f"{module}.in_proj_z", heads * size, hidden, norm=norm),
            parameters.linear(f"{module}.in_proj_a", heads, hidden, role="router"),
            parameters.linear(f"{module}.in_proj_b", heads, hidden, role="router"),
        ],
    )
    recalled = program.delta_net(
        mixed,
        decays,
        strengths,
        key_size,
        size,
        parameters.array(f"{module}.conv1d.weight", channels, 1, config.linear_conv_kernel_dim).T.flatten(),
        -np.exp(parameters.vector(f"{module}.A_log", heads)),
        parameters.vector(f"{module}.dt_bias", heads),
        [head % key_heads if parameters.tiled_value_heads else head * key_heads // heads for head in range(heads)],
    )
    # Of all its norms, only this one's weight is no offset.
    normed = program.rms_norm(recalled, parameters.vector(f"{module}.norm.weight", size), config.rms_norm_eps)
    output = parameters.linear(f"{module}.out_proj", hidden, heads * size)
    return program.pointwise(gate, activation="silu", times=normed), output


def _prediction_head(blocks: Blocks[Config], normed: int, add_feed_forward: FeedForward) -> int:
    """One more layer, whose input at each position is that token and the hidden state before it.

    Every step stores its keys and values. The rest runs only to draft, on its own hidden states from the second guess.
    """
    program, hidden, layer = blocks.program, blocks.config.hidden_size, "mtp.layers.0"
    attention, log = Attention(blocks, layer, FULL), program.row_log(hidden)

    def entry(states: int | None) -> int:
        token = blocks.norm(blocks.embedding(), "mtp.pre_fc_norm_embedding")
        state = blocks.norm(program.previous_rows(log, states), "mtp.pre_fc_norm_hidden")
        joined = program.concat([(token, 0, hidden), (state, 0, hidden)])
        return program.linear(joined, [blocks.parameters.linear("mtp.fc", hidden, 2 * hidden)])[0]

    k, v = attention.project(entry(normed), "kv")
    attention.attend(None, attention.normalize(k, "k"), v)
    program.log_rows(log, normed)

    blocks.begin_section()
    x = entry(None)
    x = blocks.add_output(x, *_gated_attention(attention, x, first_position=1))  # no state precedes position 0
    normed = blocks.norm(add_feed_forward(blocks, x, layer), "mtp.norm")
    program.log_rows(log, normed)
    return blocks.logits(normed)
