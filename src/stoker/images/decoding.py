"""Decodes an image file's first frame to upright 8-bit RGB over a white background."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from stoker.images.limits import UnusableImageError, check_size, media_type

# Only these decoders get a client's bytes. An MPO file is a JPEG followed by more images.
_READERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "image/png": PngImagePlugin.PngImageFile,
    "image/jpeg": JpegImagePlugin.JpegImageFile,
    "image/webp": WebPImagePlugin.WebPImageFile,
    "image/gif": GifImagePlugin.GifImageFile,
}
_MIRRORS = {2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM}
_QUARTER_TURNS = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def measure(data: bytes) -> tuple[int, int]:
    """Returns the width and height that `decode` will give, from the header alone."""
    with _decode_errors():
        image = _open(data)
        return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size


def decode(data: bytes) -> Image.Image:
    with _decode_errors():
        return _upright_rgb(_open(data))


def as_png(image: Image.Image) -> bytes:
    check_size(*image.size)
    file = io.BytesIO()
    with _decode_errors():
        _upright_rgb(image).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


@contextmanager
def _decode_errors() -> Iterator[None]:
    try:
        yield
    except (UnusableImageError, MemoryError):
        raise
    except Exception as error:  # decoders fail in many ways
        raise UnusableImageError(f"the image cannot be decoded: {error}") from None


def _open(data: bytes) -> Image.Image:
    image = _READERS[media_type(data)](io.BytesIO(data))
    check_size(*image.size)
    return image


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method would decode the pixels, to look for metadata behind them.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not make the image unusable
        return 1


def _upright_rgb(image: Image.Image) -> Image.Image:
    turn = (_MIRRORS | _QUARTER_TURNS).get(_orientation(image))
    image.load()
    if image.mode.startswith("I;16"):
        image = _eight_bit_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's conversion clips at 255, which leaves nearly everything white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
