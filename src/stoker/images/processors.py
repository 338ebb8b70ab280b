"""How each model family tiles an image and writes it in a prompt.

Stored sessions hold hashes of these classes' reprs, so their names and fields must not change.
"""

import math
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image

Size = tuple[int, int]  # width and height
_Side = Annotated[int, Meta(ge=1, le=8192)]
_PerChannel = float | tuple[float, float, float]
_Filter = Literal[0, 1, 2, 3, 4, 5]  # Pillow's numbers
_MAX_EDGE = 4096  # whatever an Idefics 3 processor's files say


class Layout(NamedTuple):
    """An image is resized to each of `steps` in turn. Its tiles are the grid's cells, then the whole image."""

    steps: tuple[Size, ...]
    tile: Size
    columns: int = 0
    rows: int = 0

    @property
    def tiles(self) -> int:
        return self.columns * self.rows + 1

    @property
    def first_width(self) -> int:
        return (*self.steps, self.tile)[0][0]


class ImageProcessor(Struct, frozen=True, kw_only=True):
    placeholder: ClassVar[str]  # what a chat template writes for an image
    token: ClassVar[str]  # the token at each position of a tile

    resample: _Filter = 2
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _PerChannel = 0.5
    image_std: _PerChannel = 0.5

    @property
    @abstractmethod
    def tile_tokens(self) -> int: ...

    @abstractmethod
    def layout(self, size: Size, low_detail: bool) -> Layout: ...

    @abstractmethod
    def text(self, layout: Layout) -> str: ...

    def cut(self, image: Image.Image, layout: Layout) -> NDArray[np.uint8]:
        """Returns [tiles, channels, height, width]."""
        for size in layout.steps:
            image = image.resize(size, self.resample)
        width, height = layout.tile
        corners = ((column * width, row * height) for row in range(layout.rows) for column in range(layout.columns))
        tiles = [image.crop((left, top, left + width, top + height)) for left, top in corners]
        tiles.append(image.resize(layout.tile, self.resample))
        return np.ascontiguousarray(np.stack([np.asarray(tile).transpose(2, 0, 1) for tile in tiles]))

    def levels(self) -> NDArray[np.float32]:
        """Returns [channels, 256], the normalized value of each 8-bit one."""
        levels = (np.arange(256) * (self.rescale_factor if self.do_rescale else 1)).astype(np.float32)
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        return (levels - np.full(3, mean, np.float32)[:, None]) / np.full(3, std, np.float32)[:, None]


class _Rectangle(Struct, frozen=True):
    width: _Side
    height: _Side


class Gemma3(ImageProcessor, frozen=True, kw_only=True):
    placeholder: ClassVar[str] = "<start_of_image>"
    token: ClassVar[str] = "<image_soft_token>"

    size: _Rectangle
    image_seq_length: _Side = 256

    @property
    def tile_tokens(self) -> int:
        return self.image_seq_length

    def layout(self, size: Size, low_detail: bool) -> Layout:
        return Layout((), (self.size.width, self.size.height))

    def text(self, layout: Layout) -> str:
        return f"\n\n{self.placeholder}{self.token * self.tile_tokens}<end_of_image>\n\n"


class _Edge(Struct, frozen=True):
    longest_edge: _Side


class Idefics3(ImageProcessor, frozen=True, kw_only=True):
    """SmolVLM uses this too."""

    placeholder: ClassVar[str] = "<image>"
    token: ClassVar[str] = "<image>"

    size: _Edge
    max_image_size: _Edge
    resample: _Filter = 1
    do_resize: bool = True
    do_image_splitting: bool = True
    image_seq_len: _Side = 169

    @property
    def tile_tokens(self) -> int:
        return self.image_seq_len

    def layout(self, size: Size, low_detail: bool) -> Layout:
        side = self.max_image_size.longest_edge
        steps = []
        if self.do_resize:
            width, height = _with_longest_edge(size, self.size.longest_edge)
            size = (width + width % 2, height) if size[0] < size[1] else (width, height + height % 2)
            size = max(size[0], 1), max(size[1], 1)
            if max(size) > _MAX_EDGE:
                width, height = _with_longest_edge(size, _MAX_EDGE)
                size = max(width, 1), max(height, 1)
            steps.append(size)
        if low_detail or not self.do_image_splitting:
            return Layout(tuple(steps), (side, side))
        filled = _with_longest_edge(size, math.ceil(max(size) / side) * side)
        columns, rows = (max(math.ceil(length / side), 1) for length in filled)
        steps.append((columns * side, rows * side))
        return Layout(tuple(steps), (side, side), *((columns, rows) if columns * rows > 1 else ()))

    def text(self, layout: Layout) -> str:
        edge = "<fake_token_around_image>"
        tile = self.token * self.tile_tokens
        grid = "".join(
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(layout.columns)) + "\n"
            for row in range(layout.rows)
        )
        return (grid and grid + "\n") + f"{edge}<global-img>{tile}{edge}"


_BY_MODEL_TYPE: dict[str, type[ImageProcessor]] = {"gemma3": Gemma3, "idefics3": Idefics3, "smolvlm": Idefics3}


def read_processor(model_type: str, preprocessor: dict[str, Any], processor: dict[str, Any]) -> ImageProcessor:
    """Takes preprocessor_config.json and processor_config.json, which may embed the first. Raises ValueError."""
    if model_type not in _BY_MODEL_TYPE:
        raise ValueError(f"the processor of {model_type!r} models is not supported")
    inner = msgspec.convert(processor.get("image_processor") or preprocessor, dict[str, Any])
    settings = {name: value for part in (inner, processor) for name, value in part.items() if value is not None}
    return msgspec.convert(settings, _BY_MODEL_TYPE[model_type])


def _with_longest_edge(size: Size, edge: int) -> Size:
    """Rounds as transformers does, down to the order of the divisions."""
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if size[0] >= size[1] else (int(edge * ratio), edge)
