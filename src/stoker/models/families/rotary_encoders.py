"""Encoders with RoPE and gated MLPs: nomic-bert, ModernBERT and EmbeddingGemma."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from stoker.models.families.bert import count_token_types
from stoker.models.families.config import FULL, SLIDING, Activation, KVSpec, LayerType
from stoker.models.families.numbers import Count, HeadSize, Positive, Size, Theta
from stoker.models.families.record import GgufMetadata, GgufNames
from stoker.models.families.rope import Rope
from stoker.models.families.text_encoder import (
    GGUF_MODES,
    Dense,
    HeadLayer,
    LayerNorm,
    Mode,
    RotaryEncoderConfig,
    TextEncoderConfig,
    read_encoder_keys,
)

Window = Annotated[int, Meta(ge=2, le=1 << 30)]  # both sides together


def _read_nomic_keys(gguf: GgufMetadata) -> None:
    read_encoder_keys(gguf)
    count_token_types(gguf)


_NOMIC_TENSORS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "emb_ln",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}


class NomicBertConfig(RotaryEncoderConfig, kw_only=True):
    graph = "rotary_encoders:build_nomic_bert"
    gguf = GgufNames("nomic-bert", _read_nomic_keys, _NOMIC_TENSORS)
    renames: ClassVar[dict[str, str]] = {r"^(nomic_)?bert\.": "", r"^model\.layers\.": "encoder.layers."}
    unused = ("cls", "pooler")

    max_position_embeddings: Size = 2048
    type_vocab_size: Count = 2
    hidden_act: Activation = "silu"
    # The keys of Nomic's own code, which transformers does not read.
    n_embd: Size | None = None
    n_inner: Size | None = None
    n_layer: Size | None = None
    n_head: Size | None = None
    n_positions: Size | None = None
    max_trained_positions: Size = 2048
    layer_norm_epsilon: Positive | None = None
    rotary_emb_base: Theta = 1000
    moe_every_n_layers: Literal[0] = 0
    activation_function: Literal["swiglu"] = "swiglu"
    rotary_emb_fraction: Annotated[float, Meta(ge=1, le=1)] = 1
    rotary_emb_scale_base: None = None
    rotary_emb_interleaved: bool = False
    prenorm: bool = False
    parallel_block: bool = False
    use_rms_norm: bool = False
    causal: bool = False

    def __post_init__(self) -> None:
        self.hidden_size = self.n_embd or self.hidden_size
        self.intermediate_size = self.n_inner or self.intermediate_size
        self.num_hidden_layers = self.n_layer or self.num_hidden_layers
        self.num_attention_heads = self.n_head or self.num_attention_heads
        self.layer_norm_eps = self.layer_norm_epsilon or self.layer_norm_eps
        if self.n_positions:  # Longer texts would need a RoPE scaling that depends on each text's length.
            self.max_position_embeddings = min(self.n_positions, self.max_trained_positions)
        super().__post_init__()
        for key in ("rotary_emb_interleaved", "prenorm", "parallel_block", "use_rms_norm", "causal"):
            if getattr(self, key):
                raise ValueError(f"{key} must be false")

    def default_theta(self, kind: LayerType) -> float:
        return self.rotary_emb_base


def _read_modernbert_keys(gguf: GgufMetadata) -> None:
    read_encoder_keys(gguf)
    is_listed = isinstance(gguf.keys.get("attention.sliding_window_pattern"), list)
    sliding = gguf.layer_flags("attention.sliding_window_pattern", 3)
    sliding = sliding if is_listed else [False, *sliding[:-1]]  # A period starts with its full layer.
    gguf.config |= {
        "local_attention": gguf.apply_sliding_window(sliding),
        "norm_eps": gguf.config.get("rms_norm_eps") or gguf.config.get("layer_norm_eps"),
        "norm_bias": "token_embd_norm.bias" in gguf.tensors,
        "hidden_activation": gguf.take("hidden_activation", str, "gelu"),
        "classifier_activation": gguf.take("classifier.activation", str, "gelu"),
        "classifier_pooling": GGUF_MODES.get(gguf.take("classifier.pooling_type", int, 1), "unknown"),
    }


_MODERNBERT_TENSORS = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
}


class ModernBertConfig(RotaryEncoderConfig, kw_only=True):
    graph = "rotary_encoders:build_modernbert"
    gguf = GgufNames("modern-bert", _read_modernbert_keys, _MODERNBERT_TENSORS)
    renames: ClassVar[dict[str, str]] = {r"^model\.": ""}
    unused = ("head", "decoder")

    intermediate_size: Size = 1152
    num_hidden_layers: Size = 22
    max_position_embeddings: Size = 8192
    hidden_activation: Activation = "gelu"
    layer_norm_eps: Positive = field(default=1e-5, name="norm_eps")
    norm_bias: bool = False
    local_attention: Window = 128
    global_attn_every_n_layers: Size = 3
    global_rope_theta: Theta = 160_000
    local_rope_theta: Theta = 10_000
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Activation | Literal["tanh"] = "gelu"

    @property
    def radius(self) -> int:
        return self.local_attention // 2

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if index % self.global_attn_every_n_layers else FULL

    def default_theta(self, kind: LayerType) -> float:
        return self.global_rope_theta if kind == FULL else self.local_rope_theta

    def classifier(self) -> tuple[Mode, tuple[HeadLayer, ...]]:
        dense = Dense("head.dense", self.hidden_size, self.classifier_activation)
        norm = LayerNorm("head.norm", self.layer_norm_eps, self.norm_bias)
        return self.classifier_pooling, (dense, norm, Dense("classifier", 1))


def _read_gemma_keys(gguf: GgufMetadata) -> None:
    read_encoder_keys(gguf)
    window = gguf.apply_sliding_window(gguf.layer_flags("attention.sliding_window_pattern", 6))
    gguf.config |= {"sliding_window": window, "query_pre_attn_scalar": gguf.config["head_dim"]}


_GEMMA_TENSORS = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


class EmbeddingGemmaConfig(RotaryEncoderConfig, kw_only=True):
    graph = "rotary_encoders:build_embedding_gemma"
    gguf = GgufNames("gemma-embedding", _read_gemma_keys, _GEMMA_TENSORS)
    renames: ClassVar[dict[str, str]] = {r"^model\.": ""}
    unused = ("lm_head",)
    norm_offset = 1
    has_dense_modules = True

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: HeadSize = 256
    max_position_embeddings: Size = 131_072
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    query_pre_attn_scalar: Positive = 256
    sliding_window: Window = 4096
    sliding_window_pattern: Size = 6
    rope_theta: Theta = 1_000_000
    rope_local_base_freq: Theta = 10_000
    attn_logit_softcapping: None = None

    @classmethod
    def is_variant(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "gemma3_text" and config.get("use_bidirectional_attention") is True

    @property
    def head_size(self) -> int:
        return self.head_dim

    @property
    def kv_spec(self) -> KVSpec:
        return KVSpec(self.num_key_value_heads, self.head_dim)

    @property
    def radius(self) -> int:
        return self.sliding_window // 2

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def default_theta(self, kind: LayerType) -> float:
        return self.rope_theta

    def rope(self, kind: LayerType) -> Rope:
        local = self.rope_parameters.sliding_attention or Rope(rope_theta=self.rope_local_base_freq)
        return super().rope(kind) if kind == FULL else local


FAMILIES: dict[str, type[TextEncoderConfig]] = {
    "nomic_bert": NomicBertConfig,
    "modernbert": ModernBertConfig,
    "gemma-embedding": EmbeddingGemmaConfig,
}
