"""The base configs and cache specs. A family's subclass adds keys and overrides defaults."""

from collections.abc import Container
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct, structs

from stoker.models.families.numbers import Fraction, Positive, Size, Theta
from stoker.models.families.rope import Rope

MAX_LAYERS = 4096

LayerType = Literal["full_attention", "sliding_attention", "linear_attention", "conv", "attention", "mamba"]
Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]

FULL: LayerType = "full_attention"
SLIDING: LayerType = "sliding_attention"
LINEAR: LayerType = "linear_attention"
CONV: LayerType = "conv"


class KVSpec(NamedTuple):
    """An attention layer's cache: KV blocks, or with a `window`, a ring buffer in the sequence's state slot."""

    heads: int
    head_size: int
    window: int = 0
    shared_from: int | None = None  # the earlier layer whose cache it reads, if it has none of its own
    latent: bool = False  # whether the keys are also the values


class RecurrentSpec(NamedTuple):
    """The state of a gated delta net or of Mamba-2, which is kept in the sequence's state slot."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


class ConvolutionSpec(NamedTuple):
    """A layer that keeps only a short convolution's latest inputs, in the sequence's state slot."""

    channels: int


CacheSpec = KVSpec | RecurrentSpec | ConvolutionSpec


class DecoderConfig(Struct, kw_only=True):
    supported_layer_types: ClassVar[tuple[LayerType, ...]] = (FULL, SLIDING)
    supports_partial_rope: ClassVar[bool] = False
    latent_attention: ClassVar[bool] = False
    norm_offset: ClassVar[float] = 0  # the model adds this to its stored RMS norm weights
    activation: ClassVar[Literal["silu", "gelu"]] = "silu"
    final_norm: ClassVar[str] = "model.norm"
    mtp_modes: ClassVar[tuple[str, ...]] = ("auto", "mtp")  # the values of `speculate` that load an MTP head

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    layer_types: list[LayerType] | None = None
    sliding_window: int | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Theta = 10_000
    rope_parameters: Rope = Rope()
    rope_scaling: Rope | None = None
    rotary_dim: Size | None = None
    partial_rotary_factor: Fraction = 1
    is_causal: bool = True

    def __post_init__(self) -> None:
        if self.head_size % 16 or not (0 < self.head_size <= 512 or self.latent_attention):
            raise ValueError(f"head_dim is {self.head_size}, but must be a multiple of 16 up to 512")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.activation == "silu" and self.hidden_act != "silu":
            raise ValueError(f"hidden_act is {self.hidden_act!r}, but must be 'silu'")
        if not self.is_causal:
            raise ValueError("is_causal must be true")
        types, supported = self.layer_types, self.supported_layer_types
        if types is not None and (len(types) != self.num_hidden_layers or not set(types) <= set(supported)):
            raise ValueError(f"layer_types must name {' or '.join(supported)} for each layer")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def max_context(self) -> int:
        return self.rope(FULL).max_context(self.max_position_embeddings)

    def layer_type(self, index: int) -> LayerType:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window and SLIDING in self.supported_layer_types else FULL

    def cache_spec(self, index: int, context: int) -> CacheSpec:
        """Returns what a layer keeps between steps. An MTP head counts as the layer after the last."""
        return self.kv_spec(index, context)

    def kv_spec(self, index: int, context: int) -> KVSpec:
        window = 0
        if self.layer_type(index) == SLIDING:
            window = self.sliding_window or 0
            if window < 1:
                raise ValueError("a sliding_attention layer needs a sliding_window")
        # A window that covers the context never slides, so its layer uses KV blocks, which can be truncated.
        return KVSpec(self.kv_heads, self.head_size, window if window < context else 0)

    def loads_mtp(self, speculate: str, tensor_names: Container[str]) -> bool:
        return False

    def uses_rope(self, index: int) -> bool:
        return True

    def query_growth(self) -> tuple[float, int] | None:
        """Returns (beta, period) if queries are multiplied by 1 + beta * log(1 + position // period)."""
        return None

    def rope(self, kind: LayerType) -> Rope:
        """Returns a layer type's RoPE settings, including those that older configs keep at the top level."""
        newer: Rope = getattr(self.rope_parameters, kind) or self.rope_parameters
        rope = self.rope_scaling or newer
        return structs.replace(
            rope,
            rope_theta=rope.rope_theta or newer.rope_theta or self.rope_theta,
            partial_rotary_factor=rope.partial_rotary_factor or self.partial_rotary_factor,
        )

    def rotary_size(self, rope: Rope, head_size: int) -> int:
        if rope.kind == "proportional":
            return head_size
        size = self.rotary_dim or int(head_size * (rope.partial_rotary_factor or 1))
        if size != head_size and not (self.supports_partial_rope and 0 < size < head_size and size % 2 == 0):
            key = "rotary_dim" if self.rotary_dim else "partial_rotary_factor"
            raise ValueError(f"{key} would rotate {size} of a head's {head_size} dimensions")
        return size


class EncoderConfig(Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-12

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size")

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def kv_spec(self) -> KVSpec:
        """The one cache that all layers reuse. Heads are padded to the kernel's multiple of 16."""
        return KVSpec(self.num_attention_heads, self.head_size + -self.head_size % 16)
