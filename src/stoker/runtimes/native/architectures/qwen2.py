"""Qwen2 and Qwen2.5: Llama's layers with biases, of which the later ones may have a window."""

import msgspec

from stoker.models.families.config import FULL, SLIDING, Count, DecoderConfig, LayerType, Size


class DualChunks(msgspec.Struct):
    chunk_size: Size
    local_size: Count


class Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: Count = 28
    dual_chunk_attention_config: DualChunks | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.use_sliding_window:
            self.sliding_window = None
        if chunks := self.dual_chunk_attention_config:  # it is plain attention only within the first chunk
            first = chunks.chunk_size - chunks.local_size
            if first < 1 or self.rope(FULL).kind != "default":
                raise ValueError("dual_chunk_attention_config needs a first chunk, and no scaling of the rotation")
            self.max_position_embeddings = min(self.max_position_embeddings, first)

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window and index >= self.max_window_layers else FULL
