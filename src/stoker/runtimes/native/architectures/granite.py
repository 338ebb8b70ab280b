"""Granite's graph. A layer has attention or Mamba-2, and then an MLP, experts or both."""

from stoker.graph.operations import Matrix
from stoker.models.families.config import RecurrentSpec
from stoker.models.families.granite import GraniteConfig, GraniteHybridConfig
from stoker.runtimes.native.layers.builder import Attention, ModelBuilder
from stoker.runtimes.native.layers.experts import mix_experts
from stoker.runtimes.native.layers.recurrent import convolve, decay_rates_and_biases
from stoker.runtimes.native.weights.packing import Role
from stoker.runtimes.native.weights.parameters import ExpertLayout

_EXPERTS = ExpertLayout(gate_up="input_linear", down="output_linear")


def build(model: ModelBuilder[GraniteConfig]) -> int:
    config, graph = model.config, model.graph
    x = graph.pointwise(model.embedding(), config.embedding_multiplier)  # Input embeddings are scaled too.
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        if isinstance(spec := config.cache_spec(index, model.context), RecurrentSpec):
            update, output = _mamba(model, x, layer, spec)
        else:
            attention = Attention(model, layer, index)
            update = attention.attend(*attention.project(x), scale=config.attention_multiplier or 0)
            output = attention.output()
        if index == config.num_hidden_layers - 1:
            x, update = graph.gather_rows(x), graph.gather_rows(update)
        x = graph.pointwise(graph.linear(update, [output])[0], config.residual_multiplier, plus=x)
        x = graph.pointwise(_feed_forward(model, x, layer), config.residual_multiplier, plus=x)
    model.hidden = model.norm(x, "model.norm")
    return model.logits(graph.pointwise(model.hidden, 1 / config.logits_scaling))  # Scaling the logits would cost more.


def _mamba(model: ModelBuilder[GraniteConfig], x: int, layer: str, spec: RecurrentSpec) -> tuple[int, Matrix]:
    config, graph, params = model.config, model.graph, model.params
    assert isinstance(config, GraniteHybridConfig)
    module, norm = f"{layer}.mamba", f"{layer}.input_layernorm"
    heads, inner = spec.value_heads, spec.value_heads * spec.value_size
    parts: list[tuple[int, Role]] = [(inner, "other"), (spec.channels, "value"), (heads, "router")]
    matrices = params.fused(f"{module}.in_proj", parts, config.hidden_size, norm=norm)
    gate, xbc, time_steps = graph.linear(model.norm(x, norm), matrices)
    xbc = convolve(model, xbc, f"{module}.conv1d", config.mamba_d_conv, "silu")
    decay, skips = decay_rates_and_biases(model, module, heads), params.array(f"{module}.D", heads)
    y = graph.delta_rule(graph.delta_state(*spec), xbc, time_steps, None, [0] * heads, *decay, skips)
    normed = model.norm(graph.pointwise(gate, activation="silu", times=y), f"{module}.norm", inner)
    return normed, params.linear(f"{module}.out_proj", config.hidden_size, inner, norm=f"{module}.norm")


def _feed_forward(model: ModelBuilder[GraniteConfig], x: int, layer: str) -> int:
    config, graph = model.config, model.graph
    module, norm = f"{layer}.block_sparse_moe", f"{layer}.post_attention_layernorm"
    normed = model.norm(x, norm)
    if not config.num_local_experts:
        activated, down = _mlp(model, normed, layer, norm)
        return graph.linear(activated, [down])[0]
    sizes = config.num_local_experts, config.hidden_size, config.intermediate_size
    experts = model.params.experts(module, *sizes, norm=norm, layout=_EXPERTS)
    mixed = mix_experts(model, normed, f"{module}.router.layer", experts, config.num_experts_per_tok)
    return graph.add_linear(mixed, *_mlp(model, normed, layer, norm)) if config.mlp_size else mixed


def _mlp(model: ModelBuilder[GraniteConfig], normed: int, layer: str, norm: str) -> tuple[int, Matrix]:
    """Granite 4 fuses its gate and up matrices, but the converters of GGUF and MLX split them."""
    inner = model.config.mlp_size
    if f"{layer}.mlp.gate_proj.weight" in model.params.tensors or not model.config.shared_intermediate_size:
        return model.gated_mlp(normed, f"{layer}.mlp", inner, norm)
    return model.gated_mlp(normed, f"{layer}.shared_mlp", inner, norm, ("input_linear", "output_linear"))
