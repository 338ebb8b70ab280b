"""The mixtures of experts of Qwen3.5 and 3.6, with one more expert that all tokens share."""

from stoker.models.families.config import Size
from stoker.runtimes.native.architectures import qwen3_5
from stoker.runtimes.native.layers.builder import Blocks
from stoker.runtimes.native.layers.mlp import Experts, gated


class Config(qwen3_5.Config, kw_only=True):
    intermediate_size: Size = 1  # no layer is dense
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than num_experts")


def describe(blocks: Blocks[Config]) -> int:
    return qwen3_5.describe(blocks, _add_experts)


def _add_experts(blocks: Blocks[Config], x: int, layer: str) -> int:
    config, program, module = blocks.config, blocks.program, f"{layer}.mlp"
    normed = blocks.norm(x, norm := f"{layer}.post_attention_layernorm")
    experts = Experts(blocks, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    mixed = experts.mix(normed, experts.scores(normed, f"{module}.gate"), f"{module}.experts", norm)

    activated, down = gated(blocks, normed, f"{module}.shared_expert", config.shared_expert_intermediate_size, norm)
    (shared,) = program.linear(activated, [down])
    gate = blocks.parameters.linear(f"{module}.shared_expert_gate", 1, config.hidden_size, role="router")
    (opening,) = program.linear(normed, [gate])
    return program.pointwise(program.pointwise(opening, activation="sigmoid", times=shared, plus=mixed), plus=x)
