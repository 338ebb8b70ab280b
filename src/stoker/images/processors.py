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

from stoker.images.limits import UnusableImageError
from stoker.protocol.request import MAX_TILE_TOKENS

Size = tuple[int, int]  # width and height
_Side = Annotated[int, Meta(ge=1, le=8192)]
_Area = Annotated[int, Meta(ge=1, le=1 << 40)]
_PerChannel = float | tuple[float, float, float]
_Filter = Literal[0, 1, 2, 3, 4, 5]  # Pillow's numbers
_MAX_EDGE = 4096  # whatever an Idefics 3 processor's files say
_MAX_ASPECT_RATIO = 200  # Qwen's
_LOW_DETAIL_TOKENS = 256  # the most for an image of Qwen's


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

    @abstractmethod
    def tile_tokens(self, layout: Layout) -> int: ...

    @abstractmethod
    def layout(self, size: Size, low_detail: bool) -> Layout: ...

    @abstractmethod
    def text(self, layout: Layout) -> str: ...

    def is_capped(self, size: Size) -> bool:
        """Whether `MAX_TILE_TOKENS` makes an image smaller than the model's own processor would."""
        return False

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

    def tile_tokens(self, layout: Layout) -> int:
        return self.image_seq_length

    def layout(self, size: Size, low_detail: bool) -> Layout:
        return Layout((), (self.size.width, self.size.height))

    def text(self, layout: Layout) -> str:
        return f"\n\n{self.placeholder}{self.token * self.image_seq_length}<end_of_image>\n\n"


class Gemma3Gguf(Gemma3, frozen=True, kw_only=True):
    token: ClassVar[str] = "<pad>"  # Many GGUF vocabularies end before the image token, whose embedding is never used.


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

    def tile_tokens(self, layout: Layout) -> int:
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
        tile = self.token * self.image_seq_len
        grid = "".join(
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(layout.columns)) + "\n"
            for row in range(layout.rows)
        )
        return (grid and grid + "\n") + f"{edge}<global-img>{tile}{edge}"


class _Areas(Struct, frozen=True):
    """Despite their names, both are numbers of pixels."""

    shortest_edge: _Area = 56 * 56
    longest_edge: _Area = 28 * 28 * 1280


class Qwen3VL(ImageProcessor, frozen=True, kw_only=True):
    """Qwen3.5 uses this too. An image is one tile, of nearly its own size."""

    placeholder: ClassVar[str] = "<|vision_start|><|image_pad|><|vision_end|>"
    token: ClassVar[str] = "<|image_pad|>"

    patch_size: _Side
    merge_size: _Side = 2
    size: _Areas = _Areas()
    min_pixels: _Area | None = None  # These two are older, and replace `size`.
    max_pixels: _Area | None = None
    resample: _Filter = 3
    do_resize: Literal[True] = True
    image_mean: _PerChannel = (0.48145466, 0.4578275, 0.40821073)
    image_std: _PerChannel = (0.26862954, 0.26130258, 0.27577711)

    def tile_tokens(self, layout: Layout) -> int:
        return math.prod(layout.tile) // (self.patch_size * self.merge_size) ** 2

    def layout(self, size: Size, low_detail: bool) -> Layout:
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise UnusableImageError(f"one side may be at most {_MAX_ASPECT_RATIO} times the other for this model")
        return Layout((), self._fit(size, _LOW_DETAIL_TOKENS if low_detail else MAX_TILE_TOKENS))

    def is_capped(self, size: Size) -> bool:
        return self._fit(size, MAX_TILE_TOKENS) != self._fit(size, math.inf)

    def text(self, layout: Layout) -> str:
        return self.placeholder.replace(self.token, self.token * self.tile_tokens(layout))

    def _fit(self, size: Size, max_tokens: float) -> Size:
        """Rounds as transformers does, down to the order of the divisions."""
        side = self.patch_size * self.merge_size
        most = min(self.max_pixels or self.size.longest_edge, max_tokens * side**2)
        least = min(self.min_pixels or self.size.shortest_edge, max_tokens * side**2 / 2)  # Rounding up needs room.
        columns, rows = (round(length / side) for length in size)
        if columns * rows * side**2 > most:
            ratio = math.sqrt(math.prod(size) / most)
            columns, rows = (max(1, math.floor(length / ratio / side)) for length in size)
        elif columns * rows * side**2 < least:
            ratio = math.sqrt(least / math.prod(size))
            columns, rows = (math.ceil(length * ratio / side) for length in size)
        return columns * side, rows * side


class Gemma4(ImageProcessor, frozen=True, kw_only=True):
    """An image is one tile, which keeps its shape and is scaled up or down to fill the tokens."""

    placeholder: ClassVar[str] = "<|image|>"
    token: ClassVar[str] = "<|image|>"

    patch_size: _Side = 16
    pooling_kernel_size: _Side = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    resample: _Filter = 3
    do_resize: Literal[True] = True
    do_normalize: bool = False
    image_mean: _PerChannel = 0.0
    image_std: _PerChannel = 1.0

    def tile_tokens(self, layout: Layout) -> int:
        return math.prod(layout.tile) // (self.patch_size * self.pooling_kernel_size) ** 2

    def layout(self, size: Size, low_detail: bool) -> Layout:
        side, tokens = self.patch_size * self.pooling_kernel_size, 70 if low_detail else self.max_soft_tokens
        ratio = math.sqrt(tokens * side**2 / math.prod(size))
        columns, rows = (math.floor(ratio * length / side) for length in size)
        if not columns * rows:
            longer = min(max(size) // min(size), tokens)
            columns, rows = (longer, 1) if columns else (1, longer)
        return Layout((), (columns * side, rows * side))

    def text(self, layout: Layout) -> str:
        return f"<|image>{self.token * self.tile_tokens(layout)}<image|>"


_BY_MODEL_TYPE: dict[str, type[ImageProcessor]] = {
    "gemma3": Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma4),
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3VL),
}
_FOR_GGUF = _BY_MODEL_TYPE | {"gemma3": Gemma3Gguf}


def read_processor(
    model_type: str, preprocessor: dict[str, Any], processor: dict[str, Any], *, gguf: bool = False
) -> ImageProcessor:
    """Takes preprocessor_config.json and processor_config.json, which may embed the first. Raises ValueError."""
    if model_type not in _BY_MODEL_TYPE:
        raise ValueError(f"the processor of {model_type!r} models is not supported")
    inner = msgspec.convert(processor.get("image_processor") or preprocessor, dict[str, Any])
    settings = {name: value for part in (inner, processor) for name, value in part.items() if value is not None}
    return msgspec.convert(settings, (_FOR_GGUF if gguf else _BY_MODEL_TYPE)[model_type])


def _with_longest_edge(size: Size, edge: int) -> Size:
    """Rounds as transformers does, down to the order of the divisions."""
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if size[0] >= size[1] else (int(edge * ratio), edge)
