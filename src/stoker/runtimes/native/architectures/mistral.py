"""Mistral: Llama's layers, perhaps all with a window."""

from stoker.models.families.config import FULL, SLIDING, DecoderConfig, LayerType, Size


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: int | None = 4096

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window else FULL
