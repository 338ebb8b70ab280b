"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and after a few dense layers, routed and shared experts."""

from stoker.graph.operations import Scoring
from stoker.models.families.deepseek import DeepseekConfig
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.experts import mix_experts
from stoker.runtimes.native.layers.latent_attention import LatentAttention
from stoker.runtimes.native.layers.mtp import MTPModules, add_mtp_head


def build(model: ModelBuilder[DeepseekConfig]) -> int:
    config, params, layers = model.config, model.params, model.config.num_hidden_layers
    has_mtp = config.loads_mtp(model.options.speculate, params.tensors)
    x = model.embedding()
    for index in range(layers):
        layer = f"model.layers.{index}"
        last = index == layers - 1 and not has_mtp  # The MTP head reads every row.
        x = _add_mlp(model, LatentAttention(model, layer, index).add_to(x, last=last), layer, index)
    normed = model.norm(x, "model.norm")
    logits = model.logits(model.graph.gather_rows(normed) if has_mtp else normed)
    if mtp := config.mtp_layer(params.tensors):
        if has_mtp:
            _add_mtp_head(model, normed, mtp)
        params.ignore_module(mtp)  # It also has copies of the embedding and the output head.
    return logits


def _add_mlp(model: ModelBuilder[DeepseekConfig], x: int, layer: str, index: int) -> int:
    config, params = model.config, model.params
    if config.is_dense(index):
        return model.add_mlp(x, layer)
    module, norm = f"{layer}.mlp", f"{layer}.post_attention_layernorm"
    count, inner = config.n_routed_experts, config.moe_intermediate_size
    experts = params.experts(f"{module}.experts", count, config.hidden_size, inner, norm=norm)
    scoring = Scoring(normalize=config.norm_topk_prob, groups=config.n_group, top_groups=config.topk_group)
    if config.sigmoid_scores:
        bias = params.array(f"{module}.gate.e_score_correction_bias", count)
        scoring = scoring._replace(function="sigmoid", bias=bias, epsilon=1e-20)
    normed, top_k, scale = model.norm(x, norm), config.num_experts_per_tok, config.routed_scaling_factor
    mixed = mix_experts(model, normed, f"{module}.gate", experts, top_k, scoring, scale=scale)
    if shared := config.n_shared_experts:
        mixed = model.graph.add_linear(
            mixed, *model.gated_mlp(normed, f"{module}.shared_experts", shared * inner, norm)
        )
    return model.graph.pointwise(mixed, plus=x)


def _add_mtp_head(model: ModelBuilder[DeepseekConfig], normed: int, layer: str) -> None:
    index = model.config.num_hidden_layers
    attention = LatentAttention(model, layer, index)

    def add_layer(x: int) -> int:
        return _add_mlp(model, attention.add_to(x, first_position=1), layer, index)

    modules = MTPModules(*(f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")))
    add_mtp_head(model, normed, modules, attention.store, add_layer)
