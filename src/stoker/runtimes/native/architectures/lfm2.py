"""LFM2's graph. A layer has attention or a gated convolution, and then an MLP or experts."""

from stoker.graph.operations import Matrix, Scoring
from stoker.models.families.config import CONV
from stoker.models.families.lfm2 import Lfm2Config, Lfm2MoeConfig
from stoker.runtimes.native.layers.builder import Attention, ModelBuilder
from stoker.runtimes.native.layers.experts import mix_experts
from stoker.runtimes.native.layers.recurrent import convolve
from stoker.runtimes.native.weights.parameters import ExpertLayout

_MLP_NAMES = "w1", "w3", "w2"  # gate, up and down


def build(model: ModelBuilder[Lfm2Config]) -> int:
    config = model.config
    x = model.embedding()
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        if config.layer_type(index) == CONV:
            update, output = _gated_convolution(model, x, layer)
        else:
            update, output = _attention(Attention(model, layer, index), x)
        x = model.add_output(x, update, output, last=index == config.num_hidden_layers - 1)
        if isinstance(config, Lfm2MoeConfig) and index >= config.num_dense_layers:
            x = _add_experts(model, config, x, layer)
        else:
            x = _add_mlp(model, x, layer)
    return model.logits(model.norm(x, config.final_norm))


def _gated_convolution(model: ModelBuilder[Lfm2Config], x: int, layer: str) -> tuple[int, Matrix]:
    graph, hidden = model.graph, model.config.hidden_size
    module, norm = f"{layer}.conv", f"{layer}.operator_norm"
    matrices = model.params.fused(f"{module}.in_proj", [(hidden, "other")] * 3, hidden, norm=norm)
    input_gate, output_gate, values = graph.linear(model.norm(x, norm), matrices)
    gated = graph.pointwise(values, times=input_gate)
    convolved = convolve(model, gated, f"{module}.conv", model.config.conv_L_cache, "identity")
    return graph.pointwise(convolved, times=output_gate), model.params.linear(f"{module}.out_proj", hidden, hidden)


def _attention(attention: Attention, x: int) -> tuple[int, Matrix]:
    model, module = attention.model, attention.module
    attention.input_norm = f"{attention.layer}.operator_norm"
    q, k, v = attention.project(x)
    q = model.norm(q, f"{module}.q_layernorm", attention.head_size)
    k = model.norm(k, f"{module}.k_layernorm", attention.head_size)
    output = model.params.linear(f"{module}.out_proj", model.config.hidden_size, attention.q_width)
    return attention.attend(q, k, v), output


def _add_mlp(model: ModelBuilder[Lfm2Config], x: int, layer: str) -> int:
    module, norm, inner = f"{layer}.feed_forward", f"{layer}.ffn_norm", model.config.mlp_size
    return model.add_output(x, *model.gated_mlp(model.norm(x, norm), module, inner, norm, _MLP_NAMES))


def _add_experts(model: ModelBuilder[Lfm2Config], config: Lfm2MoeConfig, x: int, layer: str) -> int:
    module, norm = f"{layer}.feed_forward", f"{layer}.ffn_norm"
    sizes = config.num_experts, config.hidden_size, config.moe_intermediate_size
    experts = model.params.experts(f"{module}.experts", *sizes, norm=norm, layout=ExpertLayout(*_MLP_NAMES))
    bias = model.params.array(f"{module}.expert_bias", config.num_experts) if config.use_expert_bias else None
    routing = config.num_experts_per_tok, Scoring("sigmoid", config.norm_topk_prob, bias, epsilon=1e-6)
    normed = model.norm(x, norm)
    mixed = mix_experts(model, normed, f"{module}.gate", experts, *routing, scale=config.routed_scaling_factor)
    return model.graph.pointwise(mixed, plus=x)
