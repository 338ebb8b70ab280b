"""Qwen2-MoE adds experts to Llama, and Qwen3 query and key norms. Later ones mix delta nets with gated attention."""

from functools import partial
from typing import Any

import numpy as np

from stoker.graph.operations import Matrix, Scoring
from stoker.models.families.config import RecurrentSpec
from stoker.models.families.qwen import Qwen2MoeConfig, Qwen3Config, Qwen3MoeConfig, Qwen35Config, Qwen35MoeConfig
from stoker.runtimes.native.architectures import llama
from stoker.runtimes.native.layers.builder import AddMlp, Attention, ModelBuilder
from stoker.runtimes.native.layers.experts import mix_experts
from stoker.runtimes.native.layers.mtp import MTPModules, add_mtp_head
from stoker.runtimes.native.layers.recurrent import convolve, decay_rates_and_biases
from stoker.runtimes.native.weights.packing import Role
from stoker.runtimes.native.weights.parameters import DEFAULT_LAYOUT, ExpertLayout


def build_qwen2_moe(model: ModelBuilder[Qwen2MoeConfig]) -> int:
    return llama.build(model, add_mlp=partial(add_sparse_mlp, shared=model.config.shared_expert_intermediate_size))


def build_qwen3(model: ModelBuilder[Qwen3Config]) -> int:
    return llama.build(model, project=Attention.project_and_normalize)


def build_qwen3_moe(model: ModelBuilder[Qwen3MoeConfig]) -> int:
    return llama.build(model, project=Attention.project_and_normalize, add_mlp=add_sparse_mlp)


def add_sparse_mlp(model: ModelBuilder[Qwen2MoeConfig | Qwen3MoeConfig], x: int, layer: str, **options: Any) -> int:
    """Adds experts, or a dense MLP where the config asks for one. The `options` are those of `_add_experts`."""
    config, index = model.config, int(layer.rpartition(".")[2])
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return model.add_mlp(x, layer)
    return _add_experts(model, x, layer, normalize=config.norm_topk_prob, **options)


def _add_experts(
    model: ModelBuilder[Qwen2MoeConfig | Qwen3MoeConfig | Qwen35MoeConfig],
    x: int,
    layer: str,
    *,
    normalize: bool = True,
    shared: int = 0,
    layout: ExpertLayout = DEFAULT_LAYOUT,
) -> int:
    """`shared` is the width of the gated expert that every token takes, or 0."""
    config, module, norm = model.config, f"{layer}.mlp", f"{layer}.post_attention_layernorm"
    shape = config.num_experts, config.hidden_size, config.moe_intermediate_size
    normed, experts = model.norm(x, norm), model.params.experts(f"{module}.experts", *shape, norm=norm, layout=layout)
    scoring = Scoring(normalize=normalize)
    mixed = mix_experts(model, normed, f"{module}.gate", experts, config.num_experts_per_tok, scoring)
    if shared:
        activated, down = model.gated_mlp(normed, f"{module}.shared_expert", shared, norm)
        (update,) = model.graph.linear(activated, [down])
        score = model.linear(normed, f"{module}.shared_expert_gate", 1, config.hidden_size, "router")
        mixed = model.graph.pointwise(score, activation="sigmoid", times=update, plus=mixed)
    return model.graph.pointwise(mixed, plus=x)


def build_qwen35(model: ModelBuilder[Qwen35Config], add_mlp: AddMlp = ModelBuilder.add_mlp) -> int:
    has_mtp = model.config.loads_mtp(model.options.speculate, model.params.tensors)
    x = model.embedding()
    layers = model.config.num_hidden_layers
    for index in range(layers):
        layer = f"model.layers.{index}"
        spec = model.config.cache_spec(index, model.context)
        gathers_rows = index == layers - 1 and not has_mtp  # The MTP head reads every row.
        if isinstance(spec, RecurrentSpec):
            update, output = _delta_net(model, x, layer, spec)
        else:
            update, output = _gated_attention(Attention(model, layer, index, gathers_last=gathers_rows), x)
        x = model.add_output(x, update, output, last=gathers_rows)
        x = add_mlp(model, x, layer)
    normed = model.norm(x, "model.norm")
    if not has_mtp:
        model.params.ignore_module("mtp")
        return model.logits(normed)
    logits = model.logits(model.graph.gather_rows(normed))
    _add_mtp_head(model, normed, add_mlp)
    return logits


def _gated_attention(attention: Attention, x: int, first_position: int = 0) -> tuple[int, Matrix]:
    graph, size, width = attention.model.graph, attention.head_size, 2 * attention.q_width
    both, k, v = attention.project(x, q_width=width)  # each head's query, and then its gate
    q, gate = (graph.concat([(both, at, size) for at in range(first, width, 2 * size)]) for first in (0, size))
    q, k = attention.normalize(q, "q"), attention.normalize(k, "k")
    attended = attention.attend(q, k, v, first_position=first_position)
    return graph.pointwise(gate, activation="sigmoid", times=attended), attention.output()


def _delta_net(model: ModelBuilder[Qwen35Config], x: int, layer: str, spec: RecurrentSpec) -> tuple[int, Matrix]:
    config, graph, params = model.config, model.graph, model.params
    module, norm = f"{layer}.linear_attn", f"{layer}.input_layernorm"
    key_heads, _, heads, size = spec
    qkv, gate, decays, beta = graph.linear(model.norm(x, norm), _delta_net_inputs(model, module, norm, spec))
    is_tiled = params.is_gguf and config.gguf_tiles_heads
    key_head_of = [head % key_heads if is_tiled else head * key_heads // heads for head in range(heads)]
    qkv = convolve(model, qkv, f"{module}.conv1d", config.linear_conv_kernel_dim, "silu")
    decay = decay_rates_and_biases(model, module, heads)
    y = graph.delta_rule(graph.delta_state(*spec), qkv, decays, beta, key_head_of, *decay)
    # Unlike the model's other norms, this one adds no offset to its weight.
    normed = graph.rms_norm(y, params.array(f"{module}.norm.weight", size), config.rms_norm_eps)
    output = params.linear(f"{module}.out_proj", config.hidden_size, heads * size)
    if config.gguf_tiles_heads:
        _note_tiled_heads(model, module, spec)
    return graph.pointwise(gate, activation="silu", times=normed), output


def _note_tiled_heads(model: ModelBuilder[Qwen35Config], module: str, spec: RecurrentSpec) -> None:
    """Hugging Face groups the value heads by key head. In GGUF, consecutive ones have consecutive key heads."""
    key_heads, key_size, heads, size = spec
    order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    values = (order[:, None] * size + np.arange(size)).ravel()
    hidden, first_value = np.arange(model.config.hidden_size), 2 * key_heads * key_size
    model.params.gguf_orders |= {
        f"{module}.in_proj_qkv": (np.concatenate([np.arange(first_value), first_value + values]), hidden),
        f"{module}.in_proj_z": (values, hidden),
        f"{module}.in_proj_a": (order, hidden),
        f"{module}.in_proj_b": (order, hidden),
        f"{module}.out_proj": (hidden, values),
    }


def _delta_net_inputs(model: ModelBuilder[Qwen35Config], module: str, norm: str, spec: RecurrentSpec) -> list[Matrix]:
    """Returns the projections qkv, z, a and b. Qwen3-Next fuses them in pairs, whose rows are grouped by key head."""
    params, hidden = model.params, model.config.hidden_size
    key_heads, key_size, heads, size = spec

    def project(name: str, fused: str, sizes: list[int], parts: slice, role: Role, norm: str = "") -> Matrix:
        """`sizes` has the rows that each part of the fused module has for one key head."""
        if f"{module}.in_proj_{fused}.weight" not in params.tensors:
            return params.linear(
                f"{module}.in_proj_{name}", key_heads * sum(sizes[parts]), hidden, role=role, norm=norm
            )
        rows = np.arange(key_heads * sum(sizes)).reshape(key_heads, -1)
        chosen = np.concatenate(np.split(rows, np.cumsum(sizes), axis=1)[parts], axis=None).tolist()
        return params.select(f"{module}.in_proj_{fused}", (rows.size, hidden), chosen, role=role, norm=norm)

    share = heads // key_heads
    qkvz, ba = [key_size, key_size, share * size, share * size], [share, share]
    return [
        project("qkv", "qkvz", qkvz, slice(0, 3), "value", norm),
        project("z", "qkvz", qkvz, slice(3, 4), "other", norm),
        project("a", "ba", ba, slice(1, 2), "router"),
        project("b", "ba", ba, slice(0, 1), "router"),
    ]


def _add_mtp_head(model: ModelBuilder[Qwen35Config], normed: int, add_mlp: AddMlp) -> None:
    attention = Attention(model, "mtp.layers.0", model.config.num_hidden_layers)

    def store_kv(x: int) -> None:
        k, v = attention.project(x, "kv")
        attention.store(attention.normalize(k, "k"), v)

    def add_layer(x: int) -> int:
        return add_mlp(model, model.add_output(x, *_gated_attention(attention, x, first_position=1)), attention.layer)

    modules = MTPModules("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    add_mtp_head(model, normed, modules, store_kv, add_layer)


def build_qwen35_moe(model: ModelBuilder[Qwen35MoeConfig]) -> int:
    return build_qwen35(model, partial(_add_experts, shared=model.config.shared_expert_intermediate_size))
