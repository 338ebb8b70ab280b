"""Llama 1 to 3, and the families with nearly the same layers: Mistral, Mixtral, SmolLM, Phi-3 and Phi-4."""

from typing import Literal

from msgspec import structs

from stoker.models.families.config import FULL, SLIDING, DecoderConfig, LayerType
from stoker.models.families.numbers import Length, Positive, Size, Theta
from stoker.models.families.record import Family, GgufMetadata, GgufNames
from stoker.models.families.rope import Rope
from stoker.models.families.vision.siglip import Idefics3Config


class LlamaConfig(DecoderConfig, kw_only=True):
    supported_layer_types = (FULL,)

    num_local_experts: Literal[0] = 0


class MistralConfig(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: int | None = 4096


class Ministral3Config(MistralConfig, kw_only=True):
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262_144
    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None
    rope_theta: Theta = 1_000_000
    rope_parameters: Rope = Rope(
        "yarn",
        factor=16,
        original_max_position_embeddings=16_384,
        mscale=1,
        mscale_all_dim=1,
        llama_4_scaling_beta=0.1,
    )

    def query_growth(self) -> tuple[float, int] | None:
        rope = self.rope(FULL)
        period = rope.original_max_position_embeddings or self.max_position_embeddings
        return (rope.llama_4_scaling_beta, period) if rope.llama_4_scaling_beta else None


class MixtralConfig(MistralConfig, kw_only=True):
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 1_000_000
    sliding_window: int | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2


class SmolLM3Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    rope_theta: Theta = 2_000_000
    no_rope_layers: list[int] | None = None  # despite its name, 1 for each layer that uses RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each layer")

    def uses_rope(self, index: int) -> bool:
        return bool(self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval)

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.use_sliding_window and self.sliding_window and not self.uses_rope(index) else FULL


class Phi3Config(DecoderConfig, kw_only=True):
    supports_partial_rope = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Length | None = None
    rms_norm_eps: Positive = 1e-5

    def rope(self, kind: LayerType) -> Rope:
        rope = super().rope(kind)
        original = self.original_max_position_embeddings or rope.original_max_position_embeddings or 4096
        rope_type = "longrope" if rope.kind == "yarn" else rope.kind  # the first configs called longrope "yarn"
        return structs.replace(rope, rope_type=rope_type, original_max_position_embeddings=original)


def _read_llama_keys(gguf: GgufMetadata) -> None:
    """Mixtral's files are those with experts."""
    experts = gguf.take("expert_count", int, 0)
    gguf.config["model_type"] = "mixtral" if experts else "llama"
    if experts:
        gguf.config |= {"num_local_experts": experts, "num_experts_per_tok": gguf.take("expert_used_count", int)}
        gguf.config.setdefault("num_key_value_heads", None)


def _read_mistral3_keys(gguf: GgufMetadata) -> None:
    gguf.config.setdefault("num_key_value_heads", None)
    gguf.rope |= {
        "mscale": 1,
        "mscale_all_dim": gguf.take("rope.scaling.yarn_log_multiplier", float, 0.0),
        "llama_4_scaling_beta": gguf.take("attention.temperature_scale", float, 0.0),
        "original_max_position_embeddings": gguf.scaling.get("original_max_position_embeddings"),
    }


def _read_phi3_keys(gguf: GgufMetadata) -> None:
    gguf.config["sliding_window"] = gguf.take("attention.sliding_window", int, 0) or None
    original = gguf.scaling.get("original_max_position_embeddings")
    gguf.config["original_max_position_embeddings"] = original
    names = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("long", "short")}
    if gguf.tensors.keys() >= set(names.values()):
        gguf.rope |= {key: gguf.tensors.pop(name).floats().tolist() for key, name in names.items()}
        gguf.rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        gguf.rope["attention_factor"] = gguf.take("rope.scaling.attn_factor", float, 1.0)


def _read_smollm3_keys(gguf: GgufMetadata) -> None:
    gguf.config["no_rope_layers"] = [int(flag) for flag in gguf.layer_flags("attention.rope_pattern", 4)]


_DEFAULTS = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
_PHI3_TENSORS = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
# The first files of Mixtral have tensors for each of its eight experts.
_UNSTACKED_EXPERTS = {
    f"ffn_{kind}.{index}": f"mlp.experts.{index}.{kind}_proj" for kind in ("gate", "up", "down") for index in range(8)
}
_LLAMA_GGUF = GgufNames("llama", _read_llama_keys, _UNSTACKED_EXPERTS, interleaved_rope=True)
_MISTRAL3_GGUF = GgufNames("mistral3", _read_mistral3_keys, interleaved_rope=True)
FAMILIES = {
    "llama": Family(
        LlamaConfig,
        "llama:build",
        _LLAMA_GGUF,
        multimodal={"idefics3": Idefics3Config, "smolvlm": Idefics3Config},
        text_config_defaults=_DEFAULTS,
    ),
    "mistral": Family(MistralConfig, "llama:build", multimodal={"mistral3": None}),  # its GGUF files say "llama"
    "ministral3": Family(Ministral3Config, "llama:build", _MISTRAL3_GGUF),
    "mixtral": Family(MixtralConfig, "llama:build_mixtral", _LLAMA_GGUF),
    "smollm3": Family(SmolLM3Config, "llama:build", GgufNames("smollm3", _read_smollm3_keys, interleaved_rope=True)),
    "phi3": Family(Phi3Config, "llama:build_phi3", GgufNames("phi3", _read_phi3_keys, _PHI3_TENSORS)),
}
