"""What the configs of all decoders have in common. A family adds its own keys, and overrides defaults."""

from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import structs

from stoker.models.families.rope import Fraction, Rope, Theta

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
HeadSize = Annotated[int, msgspec.Meta(ge=16, le=512, multiple_of=16)]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]

FULL: LayerType = "full_attention"
SLIDING: LayerType = "sliding_attention"
LINEAR: LayerType = "linear_attention"


class DecoderConfig(msgspec.Struct, kw_only=True):
    known_layer_types: ClassVar[tuple[LayerType, ...]] = (FULL, SLIDING)
    rotates_partly: ClassVar[bool] = False  # whether the family honours partial_rotary_factor
    norm_offset: ClassVar[float] = 0  # what is added to the stored weights of norms
    activation: ClassVar[Literal["silu", "gelu"]] = "silu"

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
    rms_norm_eps: Annotated[float, msgspec.Meta(gt=0)] = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Theta = 10_000
    rope_parameters: Rope = Rope()
    rope_scaling: Rope | None = None
    rotary_dim: Size | None = None
    partial_rotary_factor: Fraction = 1
    is_causal: bool = True
    quantization_config: None = None

    def __post_init__(self) -> None:
        if self.head_size % 16 or not 0 < self.head_size <= 512:
            raise ValueError(f"head_dim is {self.head_size}, but must be a multiple of 16 up to 512")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.activation == "silu" and self.hidden_act != "silu":
            raise ValueError(f"hidden_act is {self.hidden_act!r}, but must be 'silu'")
        if not self.is_causal:
            raise ValueError("is_causal must be true")
        if self.layer_types is not None and (
            len(self.layer_types) != self.num_hidden_layers or not set(self.layer_types) <= set(self.known_layer_types)
        ):
            raise ValueError(f"layer_types must name {' or '.join(self.known_layer_types)} for each layer")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def longest_context(self) -> int:
        return self.rope(FULL).longest_context(self.max_position_embeddings)

    def layer_type(self, index: int) -> LayerType:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> LayerType:
        return FULL

    def rope(self, kind: LayerType) -> Rope:
        """That of this kind of layer, with the values that older configs keep outside it."""
        newer: Rope = getattr(self.rope_parameters, kind) or self.rope_parameters
        rope = self.rope_scaling or newer
        return structs.replace(
            rope,
            rope_theta=rope.rope_theta or newer.rope_theta or self.rope_theta,
            partial_rotary_factor=rope.partial_rotary_factor or self.partial_rotary_factor,
        )

    def rotary_size(self, rope: Rope, head_size: int) -> int:
        """How many of a head's dimensions the rotation covers."""
        if rope.kind == "proportional":
            return head_size
        size = self.rotary_dim or int(head_size * (rope.partial_rotary_factor or 1))
        if size != head_size and not (self.rotates_partly and 0 < size < head_size and size % 2 == 0):
            key = "rotary_dim" if self.rotary_dim else "partial_rotary_factor"
            raise ValueError(f"{key} would rotate {size} of a head's {head_size} dimensions")
        return size
