"""The seeded tensors of tiny checkpoints, and the record that describes one."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

VOCAB, WINDOW = 256, 40
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


class Seeded(dict):
    """Values that bfloat16 and float16 both hold exactly. Each tensor's seed is its name."""

    def add(self, name, shape, spread, mean=0.0):
        random = np.random.RandomState(zlib.crc32(name.encode()))  # its stream is frozen across numpy versions
        values = np.round((mean + spread * random.standard_normal(shape)) * 2**14) / 2**14
        self[name] = (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)

    def linear(self, module, rows, columns, gain=1.0, bias=False):
        self.add(f"{module}.weight", (rows, columns), gain / np.sqrt(columns))
        if bias:
            self.add(f"{module}.bias", rows, 0.3)

    def layer_norm(self, module, size):
        self.add(f"{module}.weight", size, 0.2, 1)
        self.add(f"{module}.bias", size, 0.2)


class Tensors(Seeded):
    def __init__(self, config):
        self.config, self.family, self.hidden = config, config["model_type"], config["hidden_size"]
        self.gemma, self.gemma4 = self.family.startswith("gemma"), self.family == "gemma4_text"
        self.qwen3_5 = self.family.startswith("qwen3_5")
        hidden, layers, vocab = self.hidden, config["num_hidden_layers"], config["vocab_size"]
        self.add("model.embed_tokens.weight", (vocab, hidden), 0.3)
        self.norm("model.norm")
        if not config["tie_word_embeddings"]:
            self.linear("lm_head", vocab, hidden, 2)
        for index, kind in enumerate(config.get("layer_types") or [FULL] * layers):
            self.layer(f"model.layers.{index}", kind, index)
        if width := config.get("hidden_size_per_layer_input"):
            self.add("model.embed_tokens_per_layer.weight", (vocab, layers * width), 0.2)
            self.linear("model.per_layer_model_projection", layers * width, hidden)
            self.norm("model.per_layer_projection_norm", width)
        if config.get("mtp_num_hidden_layers"):
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
                self.norm(f"mtp.{name}")
            self.linear("mtp.fc", hidden, 2 * hidden)
            self.layer("mtp.layers.0", FULL, 0)

    def norm(self, module, size=None, mean=1.0):
        offset = self.qwen3_5 or self.family == "gemma3_text"
        self.add(f"{module}.weight", size or self.hidden, 0.2 * mean, mean - offset)

    def layer(self, layer, kind, index):
        config, hidden = self.config, self.hidden
        shared = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")
        if kind == LINEAR:
            self.delta_net(f"{layer}.linear_attn")
        else:
            self.attention(f"{layer}.self_attn", kind, shared)

        sparse = (
            index not in config.get("mlp_only_layers", []) and (index + 1) % config.get("decoder_sparse_step", 1) == 0
        )
        if "moe" in self.family and sparse:
            self.linear(f"{layer}.mlp.gate", config["num_experts"], hidden, 1.5)
            self.experts(f"{layer}.mlp.experts", fused=self.qwen3_5 and layer.startswith("model."))
        else:
            wide = shared and config.get("use_double_wide_mlp")
            self.feed_forward(f"{layer}.mlp", config["intermediate_size"] * (2 if wide else 1))
        if inner := config.get("shared_expert_intermediate_size"):
            self.feed_forward(f"{layer}.mlp.shared_expert", inner)
            self.linear(f"{layer}.mlp.shared_expert_gate", 1, hidden)

        if self.gemma:
            self.norm(f"{layer}.pre_feedforward_layernorm")
            self.norm(f"{layer}.post_feedforward_layernorm")
        if self.gemma4:
            self.add(f"{layer}.layer_scalar", 1, 0.1, 0.8)
        if width := config.get("hidden_size_per_layer_input"):
            self.linear(f"{layer}.per_layer_input_gate", width, hidden, 0.5)
            self.linear(f"{layer}.per_layer_projection", hidden, width)
            self.norm(f"{layer}.post_per_layer_input_norm")
        if config.get("enable_moe_block"):
            self.linear(f"{layer}.router.proj", config["num_experts"], hidden, 1.5)
            self.add(f"{layer}.router.scale", hidden, 2, 8)
            self.add(f"{layer}.router.per_expert_scale", config["num_experts"], 0.3, 1)
            self.experts(f"{layer}.experts", fused=True)
            for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"):
                self.norm(f"{layer}.{name}")

    def attention(self, module, kind, shared):
        config, hidden = self.config, self.hidden
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        size, keys_are_values = config.get("head_dim", hidden // heads), kind == FULL and config.get("attention_k_eq_v")
        if self.gemma4 and kind == FULL:
            size, kv_heads = config["global_head_dim"], config.get("num_global_key_value_heads", kv_heads)
        self.linear(f"{module}.o_proj", hidden, heads * size, 0.8)
        if self.family == "phi3":
            self.linear(f"{module}.qkv_proj", (heads + 2 * kv_heads) * size, hidden, 1.2)
            return
        biased = self.family == "qwen2"
        for name, count in {"q": heads * (1 + self.qwen3_5), "k": kv_heads, "v": kv_heads}.items():
            if (shared and name != "q") or (keys_are_values and name == "v"):
                continue
            self.linear(f"{module}.{name}_proj", count * size, hidden, 1 if name == "v" else 1.4, biased)
            if name != "v" and (self.gemma or self.family.startswith("qwen3")):
                self.norm(f"{module}.{name}_norm", size, 0.5 if self.gemma4 else 1.3)  # Gemma 4 does not scale scores

    def delta_net(self, module):
        config, hidden = self.config, self.hidden
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        for name, rows in {"qkv": channels, "z": heads * size, "a": heads, "b": heads}.items():
            self.linear(f"{module}.in_proj_{name}", rows, hidden)
        self.add(f"{module}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"]), 0.5)
        self.add(f"{module}.A_log", heads, 1, -2)
        self.add(f"{module}.dt_bias", heads, 1, -1)
        self.add(f"{module}.norm.weight", size, 0.2, 1)
        self.linear(f"{module}.out_proj", hidden, heads * size, 0.5)

    def feed_forward(self, module, inner):
        for name, rows in ({"gate_up": 2 * inner} if self.family == "phi3" else {"gate": inner, "up": inner}).items():
            self.linear(f"{module}.{name}_proj", rows, self.hidden, 0.9)
        self.linear(f"{module}.down_proj", self.hidden, inner, 0.9)

    def experts(self, module, fused):
        count, inner, hidden = self.config["num_experts"], self.config["moe_intermediate_size"], self.hidden
        if fused:
            self.add(f"{module}.gate_up_proj", (count, 2 * inner, hidden), hidden**-0.5)
            self.add(f"{module}.down_proj", (count, hidden, inner), inner**-0.5)
        else:
            for expert in range(count):
                self.feed_forward(f"{module}.{expert}", inner)


@dataclass(frozen=True)
class TinyModel:
    """A module of `tiny_models` lists these in `MODELS`. Each then takes part in every test of the families."""

    config: dict  # what differs from the common config; None removes a key
    tensors: type[Seeded] = Tensors  # is built from the whole config
    variants: dict[str, dict] = field(default_factory=dict)  # changes to the config that are also compared
    # A variant, and keywords of `write_variant` that must change its logits.
    details: dict[str, tuple[str, dict]] = field(default_factory=dict)
    convert: Callable | None = None  # replaces `gguf_conversion.convert_common`
    multimodal: tuple[str, str, str] | None = None  # as in `tiny._MULTIMODAL`
    cpu_only: bool = False  # whether the CUDA backend refuses it


def flatten(ending, value):
    """Returns keywords of `write_variant` that fill every tensor with this ending."""

    def edit(tensors):
        names = [name for name in tensors if name.endswith(ending)]
        assert names
        tensors.update({name: np.full_like(tensors[name], value) for name in names})

    return {"edit": edit}
