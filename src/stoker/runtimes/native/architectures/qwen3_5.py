"""Qwen3.5's graphs: gated delta nets between layers of gated attention, with optional experts and MTP head."""

import numpy as np

from stoker._kernels import Weights
from stoker.models.families.config import RecurrentSpec
from stoker.models.families.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.mlp import AddMlp, Experts, add_dense, gated


def build(builder: ModelBuilder[Qwen35Config], add_mlp: AddMlp = add_dense) -> int:
    has_mtp = builder.config.loads_mtp(builder.options.speculate, builder.parameters.tensors)
    x = builder.embedding()
    layers = builder.config.num_hidden_layers
    for index in range(layers):
        layer = f"model.layers.{index}"
        spec = builder.config.cache_spec(index, builder.context)
        if isinstance(spec, RecurrentSpec):
            update, output = _delta_net(builder, x, layer, spec)
        else:
            update, output = _gated_attention(Attention(builder, layer, index), x)
        x = builder.add_output(x, update, output, last=index == layers - 1 and not has_mtp)
        x = add_mlp(builder, x, layer)
    normed = builder.norm(x, "model.norm")
    if not has_mtp:
        builder.parameters.ignore_module("mtp")
        return builder.logits(normed)
    logits = builder.logits(builder.program.gather_rows(normed))
    builder.mtp_logits = _mtp_head(builder, normed, add_mlp)
    return logits


def _gated_attention(attention: Attention, x: int, first_position: int = 0) -> tuple[int, Weights]:
    program, size, width = attention.builder.program, attention.head_size, 2 * attention.q_width
    both, k, v = attention.project(x, q_width=width)  # each head's query, and then its gate
    q, gate = (program.concat([(both, at, size) for at in range(first, width, 2 * size)]) for first in (0, size))
    q, k = attention.normalize(q, "q"), attention.normalize(k, "k")
    attended = attention.attend(q, k, v, first_position=first_position)
    return program.pointwise(gate, activation="sigmoid", times=attended), attention.output()


def _delta_net(builder: ModelBuilder[Qwen35Config], x: int, layer: str, spec: RecurrentSpec) -> tuple[int, Weights]:
    config, program, parameters = builder.config, builder.program, builder.parameters
    module, norm = f"{layer}.linear_attn", f"{layer}.input_layernorm"
    hidden = config.hidden_size
    key_heads, key_size, heads, size = spec
    qkv, gate, decays, beta = program.linear(
        builder.norm(x, norm),
        [
            parameters.linear(f"{module}.in_proj_qkv", spec.channels, hidden, role="value", norm=norm),
            parameters.linear(f"{module}.in_proj_z", heads * size, hidden, norm=norm),
            parameters.linear(f"{module}.in_proj_a", heads, hidden, role="router"),
            parameters.linear(f"{module}.in_proj_b", heads, hidden, role="router"),
        ],
    )
    a_log = parameters.array(f"{module}.A_log", heads)
    key_head_of = [head * key_heads // heads for head in range(heads)]
    if parameters.is_gguf:  # the converter stores -exp(A_log), and reorders the value heads
        with np.errstate(all="ignore"):
            a_log = np.log(-a_log)
        key_head_of = [head % key_heads for head in range(heads)]
    y = program.delta_net(
        qkv,
        decays,
        beta,
        key_size,
        size,
        parameters.array(f"{module}.conv1d.weight", spec.channels, 1, config.linear_conv_kernel_dim).T.flatten(),
        -np.exp(a_log),
        parameters.array(f"{module}.dt_bias", heads),
        key_head_of,
    )
    # Unlike the model's other norms, this one adds no offset to its weight.
    normed = program.rms_norm(y, parameters.array(f"{module}.norm.weight", size), config.rms_norm_eps)
    output = parameters.linear(f"{module}.out_proj", hidden, heads * size)
    return program.pointwise(gate, activation="silu", times=normed), output


def _mtp_head(builder: ModelBuilder[Qwen35Config], normed: int, add_mlp: AddMlp) -> int:
    """Adds one more layer, whose input at each position is the token and the previous hidden state.

    Every step stores its keys and values. The rest runs only to draft, and then feeds on its own hidden states.
    """
    program, hidden = builder.program, builder.config.hidden_size
    layer = "mtp.layers.0"
    attention = Attention(builder, layer, builder.config.num_hidden_layers)
    log = program.row_log(hidden)

    def head_input(states: int | None) -> int:
        token = builder.norm(builder.embedding(), "mtp.pre_fc_norm_embedding")
        state = builder.norm(program.previous_rows(log, states), "mtp.pre_fc_norm_hidden")
        joined = program.concat([(token, 0, hidden), (state, 0, hidden)])
        return program.linear(joined, [builder.parameters.linear("mtp.fc", hidden, 2 * hidden)])[0]

    k, v = attention.project(head_input(normed), "kv")
    attention.attend(None, attention.normalize(k, "k"), v)
    program.log_rows(log, normed)

    builder.begin_section()
    x = head_input(None)
    x = builder.add_output(x, *_gated_attention(attention, x, first_position=1))  # no state precedes position 0
    normed = builder.norm(add_mlp(builder, x, layer), "mtp.norm")
    program.log_rows(log, normed)
    return builder.logits(normed)


def build_moe(builder: ModelBuilder[Qwen35MoeConfig]) -> int:
    return build(builder, _add_experts)


def _add_experts(builder: ModelBuilder[Qwen35MoeConfig], x: int, layer: str) -> int:
    config, program = builder.config, builder.program
    module, norm = f"{layer}.mlp", f"{layer}.post_attention_layernorm"
    normed = builder.norm(x, norm)
    experts = Experts(builder, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    mixed = experts.apply(normed, experts.scores(normed, f"{module}.gate"), f"{module}.experts", norm)

    activated, down = gated(builder, normed, f"{module}.shared_expert", config.shared_expert_intermediate_size, norm)
    (shared,) = program.linear(activated, [down])
    gate = builder.parameters.linear(f"{module}.shared_expert_gate", 1, config.hidden_size, role="router")
    (score,) = program.linear(normed, [gate])
    return program.pointwise(program.pointwise(score, activation="sigmoid", times=shared, plus=mixed), plus=x)
