"""gpt-oss, a mixture of experts with attention sinks. Every other layer uses a sliding window."""

from stoker.models.families.config import FULL, SLIDING, DecoderConfig, LayerType
from stoker.models.families.numbers import Positive, Size, Theta
from stoker.models.families.record import Family, GgufMetadata, GgufNames
from stoker.models.families.rope import Rope

_SWIGLU = 1.702, 7  # the constants of the "clamped_swiglu" activation


class GptOssConfig(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    sliding_window: int | None = 128
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 150_000
    rope_parameters: Rope = Rope("yarn", factor=32, original_max_position_embeddings=4096, truncate=False)
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = _SWIGLU[0]
    swiglu_limit: float = _SWIGLU[1]

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.swiglu_alpha, self.swiglu_limit) != _SWIGLU:
            raise ValueError("swiglu_alpha must be {}, and swiglu_limit {}".format(*_SWIGLU))

    def default_layer_type(self, index: int) -> LayerType:
        return FULL if index % 2 else SLIDING


def _read_keys(gguf: GgufMetadata) -> None:
    gguf.expect("rope.freq_base_swa", gguf.rope["rope_theta"])
    gguf.expect("expert_feed_forward_length", gguf.config.get("intermediate_size"))
    gguf.config |= {
        "sliding_window": gguf.take("attention.sliding_window", int),
        "layer_types": gguf.sliding_layer_types(2),
        "num_local_experts": gguf.take("expert_count", int),
        "num_experts_per_tok": gguf.take("expert_used_count", int),
    }
    if "factor" in gguf.rope:  # Most files predate the key for `truncate`, and Ollama's name no type.
        gguf.rope |= {"rope_type": "yarn", "truncate": False} | gguf.scaling


_TENSORS = {
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
    # These two are Ollama's names.
    "attn_sinks": "self_attn.sinks",
    "attn_out": "self_attn.o_proj",
}
# Ollama's files name the default pre-tokenizer, with which the model garbles its messages' headers.
_GGUF = GgufNames("gpt-oss", _read_keys, _TENSORS, aliases={"gptoss": {"tokenizer.ggml.pre": "gpt-4o"}})
FAMILIES = {"gpt_oss": Family(GptOssConfig, "gpt_oss:build", _GGUF, end_texts=("<|return|>", "<|call|>"))}
