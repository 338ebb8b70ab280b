"""Opens an image file without decoding it, in bounded time and memory whatever its metadata holds."""

import io
import struct
from collections.abc import Callable
from typing import NamedTuple

from PIL import ExifTags, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from stoker.images.limits import UnusableImageError, check_size, media_type

# Pillow keeps an object for each chunk or marker, and reads each in a few calls.
_MAX_HEADER_READS = 1 << 14
_MAX_READS = 1 << 18
_EXIF_ENTRY_BYTES = 12


class Opened(NamedTuple):
    image: ImageFile.ImageFile
    header_bytes: int


class _File(io.BytesIO):
    reads_left = _MAX_HEADER_READS

    def read(self, size: int | None = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise UnusableImageError("the file is split into too many chunks")
        return super().read(size)


class _Jpeg(JpegImagePlugin.JpegImageFile):
    def getexif(self) -> Image.Exif:
        """Pillow calls this while it opens the file, before `orientation` can check the metadata."""
        return Image.Exif()


# Only these decoders get a client's bytes. An MPO file is a JPEG followed by more images.
_READERS: dict[str, Callable[[io.BytesIO], ImageFile.ImageFile]] = {
    "image/png": PngImagePlugin.PngImageFile,
    "image/jpeg": _Jpeg,
    "image/webp": WebPImagePlugin.WebPImageFile,
    "image/gif": GifImagePlugin.GifImageFile,
}


def open_image(data: bytes) -> Opened:
    file = _File(data)
    image = _READERS[media_type(data)](file)
    check_size(*image.size)
    file.reads_left = _MAX_READS
    return Opened(image, file.tell())


def orientation(image: Image.Image) -> int:
    """Returns EXIF's number for it."""
    try:
        exif = image.info.get("exif") or bytes.fromhex(image.info.get("Raw profile type exif", "").split("\n", 3)[-1])
        if exif and _entries_overlap(exif.replace(b"Exif\0\0", b"", exif.count(b"Exif\0\0", 0, 12))):
            return 1
        # PNG's own method would decode the pixels, to look for metadata behind them.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not make the image unusable
        return 1


def _entries_overlap(exif: bytes) -> bool:
    """Pillow copies each entry's values, so thousands of entries that share them would take gigabytes."""
    order = "<" if exif.startswith(b"II") else ">"
    version, start = struct.unpack_from(f"{order}HI", exif, 2)
    (count,) = struct.unpack_from(f"{order}H", exif, start)
    count = min(count, (len(exif) - start - 2) // _EXIF_ENTRY_BYTES)
    lengths = struct.unpack_from(order + "4xI4x" * count, exif, start + 2)
    is_big_tiff = b"+" in version.to_bytes(2)  # Its entries have another layout, and EXIF never uses it.
    return is_big_tiff or sum(length for length in lengths if length <= len(exif)) > 2 * len(exif)
