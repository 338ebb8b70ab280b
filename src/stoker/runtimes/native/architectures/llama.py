"""Llama's graph, which other families reuse with their own projections and MLP."""

from collections.abc import Callable

from stoker.models.families.config import DecoderConfig
from stoker.models.families.llama import MixtralConfig, Phi3Config
from stoker.runtimes.native.layers.builder import AddMlp, Attention, ModelBuilder
from stoker.runtimes.native.layers.experts import mix_experts
from stoker.runtimes.native.weights.packing import Role
from stoker.runtimes.native.weights.parameters import ExpertLayout


def build(
    model: ModelBuilder[DecoderConfig],
    *,
    project: Callable[[Attention, int], list[int]] = Attention.project,
    add_mlp: AddMlp = ModelBuilder.add_mlp,
) -> int:
    x = model.embedding()
    for index in range(model.config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(model, layer, index)
        attended = attention.attend(*project(attention, x))
        x = model.add_output(x, attended, attention.output(), last=attention.gathers_rows)
        x = add_mlp(model, x, layer)
    return model.logits(model.norm(x, "model.norm"))


def build_mixtral(model: ModelBuilder[MixtralConfig]) -> int:
    return build(model, add_mlp=_add_experts)


def _add_experts(model: ModelBuilder[MixtralConfig], x: int, layer: str) -> int:
    config, params, norm = model.config, model.params, f"{layer}.post_attention_layernorm"
    module = f"{layer}.mlp" if f"{layer}.mlp.gate.weight" in params.tensors else f"{layer}.block_sparse_moe"
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size
    experts = params.experts(f"{module}.experts", *shape, norm=norm, layout=ExpertLayout("w1", "w3", "w2"))
    mixed = mix_experts(model, model.norm(x, norm), f"{module}.gate", experts, config.num_experts_per_tok)
    return model.graph.pointwise(mixed, plus=x)


def build_phi3(model: ModelBuilder[Phi3Config]) -> int:
    return build(model, project=_fused_project, add_mlp=_add_fused_mlp)


def _fused_project(attention: Attention, x: int) -> list[int]:
    model, norm, kv_width = attention.model, attention.input_norm, attention.kv_width
    parts: list[tuple[int, Role]] = [(attention.q_width, "other"), (kv_width, "other"), (kv_width, "value")]
    matrices = model.params.fused(f"{attention.module}.qkv_proj", parts, model.config.hidden_size, norm=norm)
    return model.graph.linear(model.norm(x, norm), matrices)


def _add_fused_mlp(model: ModelBuilder[Phi3Config], x: int, layer: str) -> int:
    return model.add_mlp(x, layer, ("gate_up_proj", "down_proj"))
