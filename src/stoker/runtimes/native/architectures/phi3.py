"""Phi-3, Phi-3.5 and Phi-4: fused projections, and a rotation that may be partial or stretched pair by pair."""

from msgspec import structs

from stoker.models.families.config import FULL, SLIDING, DecoderConfig, LayerType, Size
from stoker.models.families.rope import Length, Positive, Rope
from stoker.runtimes.native.architectures import llama
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import Blocks


class Config(DecoderConfig, kw_only=True):
    rotates_partly = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Length | None = None
    rms_norm_eps: Positive = 1e-5

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window else FULL

    def rope(self, kind: LayerType) -> Rope:
        rope = super().rope(kind)
        return structs.replace(
            rope,
            rope_type="longrope" if rope.kind == "yarn" else rope.kind,  # as its first configs called it
            original_max_position_embeddings=self.original_max_position_embeddings
            or rope.original_max_position_embeddings
            or 4096,
        )


def describe(blocks: Blocks[Config]) -> int:
    return llama.describe(blocks, project=_project, add_feed_forward=_add_feed_forward)


def _project(attention: Attention, x: int) -> list[int]:
    blocks, norm, kv_width = attention.blocks, attention.input_norm, attention.kv_width
    matrices = blocks.parameters.fused(
        f"{attention.module}.qkv_proj",
        [(attention.q_width, "other"), (kv_width, "other"), (kv_width, "value")],
        blocks.config.hidden_size,
        norm=norm,
    )
    return blocks.program.linear(blocks.norm(x, norm), matrices)


def _add_feed_forward(blocks: Blocks[Config], x: int, layer: str) -> int:
    hidden, inner = blocks.config.hidden_size, blocks.config.intermediate_size
    norm = f"{layer}.post_attention_layernorm"
    gate, up = blocks.parameters.fused(f"{layer}.mlp.gate_up_proj", [(inner, "other")] * 2, hidden, norm=norm)
    down = blocks.parameters.linear(f"{layer}.mlp.down_proj", hidden, inner, role="down")
    return blocks.add_output(x, blocks.program.gated(blocks.norm(x, norm), gate, up, "silu"), down)
