"""Decodes an image file's first frame to upright 8-bit RGB over a white background, in bounded memory.

Pixels are converted in strips, so the image is never copied more than once. A large image is not copied at all: each
strip is resampled to the final width at once, which is the first of the two passes that Pillow's `resize` makes.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, JpegImagePlugin

from stoker.images import limits, png
from stoker.images.headers import open_image, orientation
from stoker.images.limits import UnusableImageError, check_size

_MIRRORS = {2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM}
_QUARTER_TURNS = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BOTTOM_FIRST = (3, 4, 7, 8)  # In these orientations, the file's first row or column ends up at the bottom.
_STRIP_PIXELS = 1 << 20
_RGB_BYTES = 4  # Pillow pads a pixel.
_STORED_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2}
_WEBP_CANVASES = 2


class Decoder:
    """Reads the header at once, and the pixels only in `decode`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with _decode_errors():
            self._image, self._header_bytes = open_image(data)
        self._orientation = orientation(self._image)
        self.size = _upright_size(self._image, self._orientation)
        self._large = self._image.width * self._image.height > limits.MAX_COPIED_PIXELS
        self._streams = self._large and self._orientation not in _QUARTER_TURNS and png.has_plain_rows(self._image)

    def plan(self, width: int) -> int:
        """Returns the bytes that decoding for a model of this `width` takes, or raises UnusableImageError."""
        if self._memory(width) > limits.MAX_DECODING_BYTES and isinstance(self._image, JpegImagePlugin.JpegImageFile):
            self._image.draft(None, (self._image.width // 2, self._image.height // 2))
        if (memory := self._memory(width)) > limits.MAX_DECODING_BYTES:
            raise UnusableImageError(
                f"a {self._image.format} file of {self.size[0]} by {self.size[1]} pixels takes {memory / 1e6:.0f} MB "
                f"to decode, and the limit is {limits.MAX_DECODING_BYTES / 1e6:.0f} MB; scale it down"
            )
        return memory

    def decode(self, width: int, resample: int) -> Image.Image:
        """Returns an image of `size`, except that a large one is already resampled to `width`. Call it only once."""
        self.plan(width)
        image, turn = self._image, self._orientation
        del self._image  # The caller resizes the result next, and needs the memory.
        with _decode_errors():
            if not self._large:
                return _upright_rgb(image, turn)
            strips = png.read_strips(image, self._data, _rows(image, turn)) if self._streams else _strips(image, turn)
            return _assemble(strips, turn, (width, _upright_size(image, turn)[1]), resample)

    def _memory(self, width: int) -> int:
        image = self._image
        own_width, height = _upright_size(image, self._orientation)
        result = (width if self._large else own_width) * height * _RGB_BYTES
        stored = 0 if self._streams else own_width * height * _STORED_BYTES.get(image.mode, _RGB_BYTES)
        if image.format == "WEBP":
            stored += _WEBP_CANVASES * stored
            return stored + own_width * height * _RGB_BYTES
        return stored + max(result, self._coefficient_bytes())

    def _coefficient_bytes(self) -> int:
        """A JPEG of several scans is held as 16-bit coefficients until its last one, at its full size."""
        image = self._image
        if not isinstance(image, JpegImagePlugin.JpegImageFile):
            return 0
        scan_start = self._header_bytes - 8 - 2 * image.layers  # if the first scan has every component
        if not image.info.get("progressive") and self._data.startswith(b"\xff\xda", scan_start):
            return 0
        samples = [across * down for _, across, down, _ in image.layer]
        return 2 * self.size[0] * self.size[1] * sum(samples) // max([*samples, 1])


def as_png(image: Image.Image) -> bytes:
    check_size(*image.size)
    file = io.BytesIO()
    with _decode_errors():
        _upright_rgb(image, orientation(image)).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


@contextmanager
def _decode_errors() -> Iterator[None]:
    try:
        yield
    except (UnusableImageError, MemoryError):
        raise
    except Exception as error:  # decoders fail in many ways
        raise UnusableImageError(f"the image cannot be decoded: {error}") from None


def _upright_size(image: Image.Image, turn: int) -> tuple[int, int]:
    return (image.height, image.width) if turn in _QUARTER_TURNS else image.size


def _upright_rgb(image: Image.Image, turn: int) -> Image.Image:
    image.load()
    if image.mode == "RGB" and not image.has_transparency_data and turn not in _MIRRORS | _QUARTER_TURNS:
        return image
    return _assemble(_strips(image, turn), turn, _upright_size(image, turn), Image.Resampling.NEAREST)


def _rows(image: Image.Image, turn: int) -> int:
    return max(1, _STRIP_PIXELS // _upright_size(image, turn)[0])


def _strips(image: Image.Image, turn: int) -> Iterator[Image.Image]:
    """Yields the parts of the image that become whole rows once it is upright."""
    width, height = _upright_size(image, turn)
    for start in range(0, height, rows := _rows(image, turn)):
        end = min(start + rows, height)
        yield image.crop((start, 0, end, width) if turn in _QUARTER_TURNS else (0, start, width, end))


def _assemble(strips: Iterable[Image.Image], turn: int, size: tuple[int, int], resample: int) -> Image.Image:
    whole = None
    done = 0
    for strip in map(_rgb, strips):
        whole = whole or Image.new("RGB", size)  # By now, the decoder has freed its own memory.
        if (method := (_MIRRORS | _QUARTER_TURNS).get(turn)) is not None:
            strip = strip.transpose(method)
        top = size[1] - done - strip.height if turn in _BOTTOM_FIRST else done
        whole.paste(strip.resize((size[0], strip.height), resample), (0, top))
        done += strip.height
    assert whole
    return whole


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _eight_bit_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's conversion clips at 255, which leaves nearly everything white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
