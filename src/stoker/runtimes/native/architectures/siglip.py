"""A SigLIP vision tower, and the connectors that make each square of its patches one token of a text model."""

import math
from typing import ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.models.checkpoint import CONNECTOR, TOWER
from stoker.models.families.config import Size
from stoker.runtimes.native.layers.encoder import ActivationName, Encoder, EncoderConfig, Epsilon


class TowerConfig(EncoderConfig, kw_only=True):
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6
    num_channels: Size = 3
    image_size: Size = 224
    patch_size: Size = 16

    @property
    def side(self) -> int:
        """In patches. What is left of the picture beyond them is not seen."""
        return self.image_size // self.patch_size


class Config(msgspec.Struct, kw_only=True):
    """That of the whole model."""

    bidirectional: ClassVar[bool] = False

    vision_config: TowerConfig

    def __post_init__(self) -> None:
        if not 0 < self.square <= self.vision_config.side or self.vision_config.side % self.square:
            raise ValueError(f"{self.vision_config.side} patches a side do not make squares of {self.square}")

    @property
    def square(self) -> int:
        """How many patches a side one token stands for."""
        raise NotImplementedError

    def merge(self, squares: NDArray[np.float32]) -> NDArray[np.float32]:
        """From [token][patch][feature] to the connector's input."""
        raise NotImplementedError

    def connect(self, encoder: Encoder[TowerConfig], width: int) -> int:
        raise NotImplementedError


class Idefics3TowerConfig(TowerConfig, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class Idefics3Config(Config, kw_only=True):
    """SmolVLM's: the patches of a square lie side by side."""

    vision_config: Idefics3TowerConfig
    scale_factor: Size = 2

    @property
    def square(self) -> int:
        return self.scale_factor

    def merge(self, squares: NDArray[np.float32]) -> NDArray[np.float32]:
        return squares.reshape(len(squares), -1)

    def connect(self, encoder: Encoder[TowerConfig], width: int) -> int:
        merged = encoder.config.hidden_size * self.square**2
        matrix = encoder.parameters.linear(f"{CONNECTOR}.modality_projection.proj", width, merged)
        return encoder.program.linear(encoder.given(merged), [matrix])[0]


class Gemma3Config(Config, kw_only=True):
    """The patches of a square are averaged."""

    bidirectional = True

    mm_tokens_per_image: Size = 256

    @property
    def square(self) -> int:
        return self.vision_config.side // math.isqrt(self.mm_tokens_per_image)

    def merge(self, squares: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.asarray(squares.mean(axis=1))

    def connect(self, encoder: Encoder[TowerConfig], width: int) -> int:
        parameters, hidden = encoder.parameters, encoder.config.hidden_size
        weight = parameters.vector(f"{CONNECTOR}.mm_soft_emb_norm.weight", hidden) + np.float32(1)
        normed = encoder.program.rms_norm(encoder.given(hidden), weight, encoder.config.layer_norm_eps)
        matrix = parameters.transposed(f"{CONNECTOR}.mm_input_projection_weight", width, hidden)
        return encoder.program.linear(normed, [matrix])[0]


class Siglip:
    def __init__(self, config: Config, encoder: Encoder[TowerConfig], width: int) -> None:
        """`width` is that of the text model."""
        self._config, self._encoder = config, encoder
        self._features = _describe_tower(encoder)
        encoder.program.begin_section()
        self._tokens = config.connect(encoder, width)
        for result in (self._features, self._tokens):
            encoder.program.retain(result)

    def encode_tile(self, tile: NDArray[np.float32]) -> NDArray[np.float32]:
        config, run = self._config, self._encoder.run
        side, patch, square = config.vision_config.side, config.vision_config.patch_size, config.square
        pixels = tile[:, : side * patch, : side * patch].reshape(-1, side, patch, side, patch)
        features = run(self._features, range(side**2), [pixels.transpose(1, 3, 0, 2, 4).reshape(side**2, -1)])
        count = side // square
        squares = features.reshape(count, square, count, square, -1).swapaxes(1, 2).reshape(count**2, square**2, -1)
        return run(self._tokens, range(count**2), [config.merge(squares.copy())]).copy()


def _describe_tower(encoder: Encoder[TowerConfig]) -> int:
    """A patch's token is its position."""
    config, parameters, program = encoder.config, encoder.parameters, encoder.program
    hidden, patch = config.hidden_size, (config.num_channels, config.patch_size, config.patch_size)
    places = parameters.linear(f"{TOWER}.embeddings.position_embedding", config.side**2, hidden, role="unrounded")
    patches = parameters.convolution(f"{TOWER}.embeddings.patch_embedding", hidden, patch)
    x = program.add_linear(program.embed(places), encoder.given(math.prod(patch)), patches)
    for index in range(config.num_hidden_layers):
        layer = f"{TOWER}.encoder.layers.{index}"
        normed = encoder.norm(x, f"{layer}.layer_norm1")
        attended = encoder.attend(normed, *(f"{layer}.self_attn.{name}_proj" for name in "qkv"))
        x = encoder.add_output(x, attended, f"{layer}.self_attn.out_proj")
        normed = encoder.norm(x, f"{layer}.layer_norm2")
        x = encoder.add_feed_forward(x, normed, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2")
    parameters.ignore_module(f"{TOWER}.head")  # SigLIP's own pooling, which no connector reads
    return encoder.norm(x, f"{TOWER}.post_layernorm")
