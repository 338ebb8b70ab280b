"""gpt-oss, with its experts in 16 bits, as transformers saves them."""

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny_tensors import FULL, SLIDING, WINDOW, Tensors, TinyModel, flatten


class GptOssTensors(Tensors):
    def layer(self, layer, kind, index):
        config, hidden = self.config, self.hidden
        heads, size, inner = config["num_attention_heads"], config["head_dim"], config["intermediate_size"]
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")
        for name, count in {"q": heads, "k": config["num_key_value_heads"], "v": config["num_key_value_heads"]}.items():
            self.linear(f"{layer}.self_attn.{name}_proj", count * size, hidden, bias=True)
        self.linear(f"{layer}.self_attn.o_proj", hidden, heads * size, 0.8, bias=True)
        self.add(f"{layer}.self_attn.sinks", heads, 1.5, 3)

        count, experts = config["num_local_experts"], f"{layer}.mlp.experts"
        self.linear(f"{layer}.mlp.router", count, hidden, 1.5, bias=True)
        self.add(f"{experts}.gate_up_proj", (count, hidden, 2 * inner), hidden**-0.5)
        self.add(f"{experts}.gate_up_proj_bias", (count, 2 * inner), 4)  # Some values reach the activation's limits.
        self.add(f"{experts}.down_proj", (count, inner, hidden), 0.05 * inner**-0.5)
        self.add(f"{experts}.down_proj_bias", (count, hidden), 0.1)


def convert(config, tensors):
    renamed = {}
    for name, values in tensors.items():
        module, _, last = name.rpartition(".")
        if module.endswith("experts"):
            kind = "bias" if last.endswith("_bias") else "weight"
            values = values if kind == "bias" else values.swapaxes(1, 2)
            parts = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate_up" in last else {"down": values}
            renamed |= {f"{module}.{part}_proj.{kind}": parts[part].copy() for part in parts}
        else:
            renamed[f"{name}.weight" if last == "sinks" else name] = values
    metadata, converted = convert_common(config, renamed, "gpt-oss")
    rope = config["rope_scaling"]
    keys = {
        "expert_count": config["num_local_experts"],
        "expert_feed_forward_length": config["intermediate_size"],
        "attention.sliding_window": config["sliding_window"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_truncate": rope["truncate"],
        "rope.scaling.yarn_beta_fast": rope["beta_fast"],
        "rope.scaling.yarn_beta_slow": rope["beta_slow"],
    }
    return metadata | {f"gpt-oss.{key}": value for key, value in keys.items()}, converted


YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 512,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": True,  # llama.cpp knows no other way.
}
AS_PUBLISHED = {"rope_scaling": YARN | {"truncate": False}}
_CONFIG = {
    "model_type": "gpt_oss",
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "attention_bias": True,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "swiglu_limit": 7.0,
    "rope_theta": 5000.0,
    "rope_scaling": YARN,
}
MODELS = {
    "gpt_oss": TinyModel(
        _CONFIG,
        GptOssTensors,
        variants={"gpt_oss_published": AS_PUBLISHED},
        details={
            "sinks": ("gpt_oss", flatten("sinks", 3)),
            "the router's bias": ("gpt_oss", flatten("router.bias", 0)),
            "the experts' biases": ("gpt_oss", flatten("down_proj_bias", 0)),
            "YaRN's exact range": ("gpt_oss", AS_PUBLISHED),
        },
        convert=convert,
    )
}
