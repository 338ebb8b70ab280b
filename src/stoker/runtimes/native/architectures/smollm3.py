"""SmolLM3: some layers have no rotation."""

from stoker.models.families.config import FULL, SLIDING, DecoderConfig, LayerType, Size
from stoker.models.families.rope import Theta
from stoker.runtimes.native.architectures import llama
from stoker.runtimes.native.layers.builder import Blocks


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    rope_theta: Theta = 2_000_000
    no_rope_layers: list[int] | None = None  # despite its name, 1 for each layer that rotates
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each layer")

    def rotates(self, index: int) -> bool:
        return bool(self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval)

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.use_sliding_window and self.sliding_window and not self.rotates(index) else FULL


def describe(blocks: Blocks[Config]) -> int:
    return llama.describe(blocks, rotates=blocks.config.rotates)
