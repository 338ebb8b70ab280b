"""Files as phones, scanners and screenshot tools write them."""

import contextlib
import io
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from stoker.images import decoding, limits
from stoker.images.decoding import Decoder, as_png
from stoker.images.limits import UnusableImageError
from tests.images.samples import noise, saved

RED, WHITE = (255, 0, 0), (255, 255, 255)


def measure(data):
    return Decoder(data).size


def decode(data, width=1):
    return Decoder(data).decode(width, Image.Resampling.LANCZOS)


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


def with_orientation(number):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = number
    return {"exif": exif}


def chunk(kind, content=b""):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def declaring(kind, side, mode="RGB", **options):
    """A file whose header declares a large square."""
    data = saved(noise((48, 48)).convert(mode), kind, **options)
    if kind == "PNG":
        return data[:8] + chunk(b"IHDR", struct.pack(">II", side, side) + data[24:29]) + data[33:]
    return data.replace(struct.pack(">HH", 48, 48), struct.pack(">HH", side, side), 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "mode"), [*(("PNG", mode) for mode in ("RGB", "RGBA", "LA", "P", "L")), ("JPEG", "RGB"), ("WEBP", "RGBA")]
)
def test_strips_give_the_pixels_of_the_whole_image(monkeypatch, kind, mode, orientation):
    source = noise((9, 7)).resize((90, 70), Image.Resampling.BICUBIC)  # A smooth image gets every PNG filter.
    source.putalpha(source.getchannel("G"))
    data = saved(source.convert(mode), kind, **with_orientation(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 800)
    assert decode(data).tobytes() == expected.tobytes()
    monkeypatch.setattr(limits, "MAX_COPIED_PIXELS", 0)
    size = expected.width // 3, expected.height // 3
    assert decode(data, size[0]).resize(size, 1).tobytes() == expected.resize(size, 1).tobytes()
    with pytest.raises(UnusableImageError):
        decode(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("kind", FILES)
def test_every_mode_decodes_alike_when_it_is_large(monkeypatch, kind):
    data, _ = FILES[kind]
    expected = decode(data).tobytes()
    monkeypatch.setattr(limits, "MAX_COPIED_PIXELS", 0)
    assert decode(data, 16).tobytes() == expected


def test_the_memory_to_decode_is_known_from_the_header():
    def megabytes(data):
        return round(Decoder(data).plan(2048) / 1e6)

    assert megabytes(declaring("PNG", 8000)) == 66  # only the resampled rows
    assert megabytes(declaring("PNG", 8000, "L")) == 64 + 66
    assert megabytes(declaring("JPEG", 7000)) == 196 + 57
    assert megabytes(declaring("JPEG", 8000)) == 64 + 33  # at half size
    assert megabytes(declaring("JPEG", 7000, progressive=True)) == 49 + 147
    for data in (declaring("PNG", 8000, **with_orientation(6)), declaring("JPEG", 8000, "CMYK", progressive=True)):
        with pytest.raises(UnusableImageError, match="limit is 256 MB"):
            megabytes(data)


def test_a_jpeg_that_would_take_too_much_is_decoded_at_half_size(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COPIED_PIXELS", 0)
    monkeypatch.setattr(limits, "MAX_DECODING_BYTES", 400)
    shown = decode(saved(plain("RGB", RED), "JPEG"), 4)
    assert shown.size == (4, 4)
    assert np.abs(np.asarray(shown, int) - RED).max() <= 3


def test_a_file_of_countless_chunks_is_refused():
    png, jpeg = saved(noise()), saved(noise(), "JPEG")
    for data in (png[:33] + chunk(b"prVt") * 20_000 + png[33:], jpeg[:2] + b"\xff\xe5\0\2" * 20_000 + jpeg[2:]):
        with pytest.raises(UnusableImageError, match="too many chunks"):
            measure(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_entries_that_share_their_values_are_not_copied(kind):
    entries = b"".join(struct.pack("<HHII", 1000 + tag, 7, 48_000, 8) for tag in range(4000))
    data = saved(noise(), kind, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 4000) + entries + bytes(4))
    tracemalloc.start()
    try:
        assert measure(data) == noise().size
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
