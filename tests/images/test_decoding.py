"""Files as phones, scanners and screenshot tools write them."""

import contextlib
import io
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from stoker.images.decoding import as_png, decode, measure
from stoker.images.limits import UnusableImageError
from tests.images.samples import noise, saved

RED, WHITE = (255, 0, 0), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


def palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


FILES = {
    "jpeg": (saved(plain("RGB", RED), "JPEG", progressive=True), RED),
    "webp": (saved(plain("RGB", RED), "WEBP"), RED),
    "half clear webp": (saved(plain("RGBA", (0, 0, 0, 128)), "WEBP", lossless=True), (127,) * 3),
    "clear png": (saved(plain("RGBA", (0, 0, 0, 0))), WHITE),
    "colour key": (saved(plain("RGB", RED), transparency=RED), WHITE),
    "grey": (saved(plain("L", 90), "JPEG"), (90,) * 3),
    "clear grey": (saved(plain("LA", (90, 0))), WHITE),
    "one bit": (saved(plain("1", 1)), WHITE),
    "16 bits": (saved(plain("I;16", 90 * 257)), (90,) * 3),
    "clear 16 bits": (saved(plain("I;16", 300), transparency=300), WHITE),
    "cmyk": (saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "palette": (saved(palette()), RED),
    "clear palette": (saved(palette(), transparency=1), WHITE),
    "gif": (saved(palette(), "GIF"), RED),
    "mpo": (saved(plain("RGB", RED), "MPO", save_all=True, append_images=[plain("RGB", "blue")]), RED),
    "damaged exif": (saved(plain("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_mode_decodes_to_rgb_over_white(kind):
    data, colour = FILES[kind]
    for shown in (decode(data), decode(as_png(Image.open(io.BytesIO(data))))):
        assert (shown.mode, shown.size) == ("RGB", measure(data))
        assert np.abs(np.asarray(shown, int) - colour).max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_turned_upright_once(kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        data = saved(noise(), kind, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
        assert measure(data) == upright.size
        assert decode(data).tobytes() == decode(as_png(Image.open(io.BytesIO(data)))).tobytes() == upright.tobytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_damage_is_refused_or_harmless(kind):
    whole, rng = saved(noise(), kind), random.Random(0)
    with pytest.raises(UnusableImageError):
        decode(whole[: len(whole) // 2])
    for _ in range(40):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        with contextlib.suppress(UnusableImageError):
            assert decode(bytes(data)).size == measure(bytes(data))
