"""The config of a multimodal model whose vision encoder is SigLIP."""

from typing import ClassVar, Literal

from msgspec import Struct

from stoker.models.families.config import Activation, EncoderConfig, Size
from stoker.models.families.rope import Positive


class SiglipConfig(EncoderConfig, kw_only=True):
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 16

    @property
    def grid_size(self) -> int:
        """Patches along each side of an image. Leftover pixels are dropped."""
        return self.image_size // self.patch_size


class MultimodalConfig(Struct, kw_only=True):
    connector: ClassVar[Literal["pixel_shuffle", "average_pool"]]  # how a square of patches becomes one token
    bidirectional: ClassVar[bool] = False  # whether the text model gives a tile's tokens bidirectional attention

    vision_config: SiglipConfig

    def __post_init__(self) -> None:
        grid = self.vision_config.grid_size
        if not 0 < self.merge_size <= grid or grid % self.merge_size:
            raise ValueError(f"{grid} patches a side cannot be divided into squares of {self.merge_size}")

    @property
    def merge_size(self) -> int:
        """Patches along each side of the square that becomes one token."""
        raise NotImplementedError
