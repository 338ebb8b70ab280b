"""The base configs of encoders that embed or rerank text, and the layers that may follow pooling."""

from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import structs

from stoker.models.families.config import FULL, EncoderConfig, LayerType
from stoker.models.families.numbers import Size
from stoker.models.families.record import GgufMetadata, GgufNames
from stoker.models.families.rope import Rope

Mode = Literal["cls", "max", "mean", "lasttoken"]
GGUF_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling type


class Dense(NamedTuple):
    module: str
    rows: int
    activation: str = "identity"  # as transformers names it
    file: Path | None = None  # if it is not stored with the model
    has_bias: bool = False  # whether a missing bias is an error


class LayerNorm(NamedTuple):
    module: str
    epsilon: float
    has_bias: bool = True
    file: Path | None = None


class LogitScore(NamedTuple):
    """One row's logit, less another's."""

    module: str
    rows: int
    true: int
    false: int | None


HeadLayer = Dense | LayerNorm | LogitScore


class TextEncoderConfig(EncoderConfig, kw_only=True):
    """A subclass is its family's record, so it also holds the tensor names and the graph."""

    graph: ClassVar[str]  # "module:function" in runtimes/native/architectures
    gguf: ClassVar[GgufNames | None] = None
    renames: ClassVar[dict[str, str]] = {}  # regular expressions that rewrite tensor names to the graph's
    unused: ClassVar[tuple[str, ...]] = ()  # modules that only training uses
    norm_offset: ClassVar[float] = 0  # the model adds this to its stored RMS norm weights
    has_dense_modules: ClassVar[bool] = False  # whether the published models have them after pooling

    vocab_size: Size
    max_position_embeddings: Size = 512

    @classmethod
    def is_variant(cls, config: dict[str, Any]) -> bool:
        """Whether a config with a decoder's `model_type` describes this family."""
        return False

    @property
    def max_context(self) -> int:
        return self.max_position_embeddings

    def classifier(self) -> tuple[Mode, tuple[HeadLayer, ...]]:
        """Returns how a reranker pools, and the layers that turn that vector into a logit."""
        raise ValueError("this architecture has no classifier")


class RotaryEncoderConfig(TextEncoderConfig, kw_only=True):
    rope_parameters: Rope = Rope()
    rope_scaling: Rope | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types needs an entry for each layer")

    @property
    def radius(self) -> int:
        """How far a sliding layer attends to either side."""
        return 0

    def layer_type(self, index: int) -> LayerType:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> LayerType:
        return FULL

    def default_theta(self, kind: LayerType) -> float:
        raise NotImplementedError

    def rope(self, kind: LayerType) -> Rope:
        newer: Rope = getattr(self.rope_parameters, kind) or self.rope_parameters
        rope = self.rope_scaling or newer
        if (rope.partial_rotary_factor or 1) != 1:
            raise ValueError("partial_rotary_factor must be 1")
        return structs.replace(rope, rope_theta=rope.rope_theta or newer.rope_theta or self.default_theta(kind))


def read_encoder_keys(gguf: GgufMetadata) -> None:
    gguf.expect("attention.causal", False)
    if "attention.layer_norm_epsilon" in gguf.keys:
        gguf.config["layer_norm_eps"] = gguf.take("attention.layer_norm_epsilon", float)
