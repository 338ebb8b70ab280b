"""Whisper, including turbo and the distilled models. The inherited keys describe its decoder."""

from typing import Annotated

from msgspec import Meta, field

from stoker._kernels import BLOCK_TOKENS
from stoker.models.families.config import Activation, DecoderConfig, EncoderConfig
from stoker.models.families.numbers import Count, Size
from stoker.models.families.record import Family

_Positions = Annotated[int, Meta(ge=2, le=1 << 14)]


class WhisperConfig(DecoderConfig, kw_only=True):
    """A sequence's first `audio_positions` hold the cross-attention keys and values, and its text follows."""

    vocab_size: Size = 51865
    hidden_size: Size = field(default=384, name="d_model")
    intermediate_size: Size = field(default=1536, name="decoder_ffn_dim")
    num_hidden_layers: Size = field(default=4, name="decoder_layers")
    num_attention_heads: Size = field(default=6, name="decoder_attention_heads")
    encoder_ffn_dim: Size = 1536
    encoder_layers: Size = 4
    encoder_attention_heads: Size = 6
    activation_function: Activation = "gelu"
    num_mel_bins: Annotated[int, Meta(ge=1, le=200)] = 80
    max_source_positions: _Positions = 1500
    max_target_positions: _Positions = 448
    decoder_start_token_id: Count = 50257
    eos_token_id: Count = 50256
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        # Some configs have these keys for the encoder, or as leftovers that transformers does not read.
        self.num_key_value_heads = self.head_dim = None
        self.max_position_embeddings = self.audio_positions + self.max_target_positions
        super().__post_init__()

    @property
    def audio_positions(self) -> int:
        """These are whole KV blocks, so that the prefix cache can hold all of the encoder's work."""
        return self.max_source_positions + -self.max_source_positions % BLOCK_TOKENS

    @property
    def encoder(self) -> EncoderConfig:
        return self._stack(self.encoder_layers, self.encoder_attention_heads, self.encoder_ffn_dim)

    @property
    def decoder(self) -> EncoderConfig:
        """The decoder's layers have the same parts as the encoder's."""
        return self._stack(self.num_hidden_layers, self.num_attention_heads, self.intermediate_size)

    def _stack(self, layers: int, heads: int, inner: int) -> EncoderConfig:
        return EncoderConfig(
            hidden_size=self.hidden_size,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            hidden_act=self.activation_function,
            layer_norm_eps=1e-5,
        )


FAMILIES = {"whisper": Family(WhisperConfig, "whisper:build")}
