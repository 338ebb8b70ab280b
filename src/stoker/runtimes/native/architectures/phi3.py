"""Phi-3's graph: Llama's, with fused projections."""

from stoker.models.families.phi3 import Phi3Config
from stoker.runtimes.native.architectures import llama
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import ModelBuilder


def build(builder: ModelBuilder[Phi3Config]) -> int:
    return llama.build(builder, project=_project, add_mlp=_add_mlp)


def _project(attention: Attention, x: int) -> list[int]:
    builder, norm, kv_width = attention.builder, attention.input_norm, attention.kv_width
    matrices = builder.parameters.fused(
        f"{attention.module}.qkv_proj",
        [(attention.q_width, "other"), (kv_width, "other"), (kv_width, "value")],
        builder.config.hidden_size,
        norm=norm,
    )
    return builder.program.linear(builder.norm(x, norm), matrices)


def _add_mlp(builder: ModelBuilder[Phi3Config], x: int, layer: str) -> int:
    hidden, inner = builder.config.hidden_size, builder.config.intermediate_size
    norm = f"{layer}.post_attention_layernorm"
    gate, up = builder.parameters.fused(f"{layer}.mlp.gate_up_proj", [(inner, "other")] * 2, hidden, norm=norm)
    down = builder.parameters.linear(f"{layer}.mlp.down_proj", hidden, inner, role="down")
    return builder.add_output(x, builder.program.gated(builder.norm(x, norm), gate, up, "silu"), down)
