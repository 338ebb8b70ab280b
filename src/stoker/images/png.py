"""Decodes a PNG a few rows at a time. Pillow decodes only whole images, at four bytes for each pixel."""

import struct
import zlib
from collections.abc import Iterator

from PIL import Image, ImageFile

from stoker.images.limits import UnusableImageError

_CHUNK_HEADER = struct.Struct(">I4s")
_CRC_BYTES = 4


def has_plain_rows(image: ImageFile.ImageFile) -> bool:
    """Returns whether it is a PNG that stores whole rows in order, with the bytes that Pillow gives back."""
    if image.format != "PNG" or image.mode not in ("LA", "RGB", "RGBA") or image.info.get("interlace"):
        return False
    return [(tile.extents, tile.args) for tile in image.tile] == [((0, 0, *image.size), image.mode)]


def read_strips(image: ImageFile.ImageFile, data: bytes, rows: int) -> Iterator[Image.Image]:
    row_bytes = 1 + image.width * len(image.mode)  # A row starts with the number of its filter.
    inflater = zlib.decompressobj()
    compressed = _pixel_data(data, image.tile[0].offset - _CHUNK_HEADER.size)
    above = bytes(row_bytes)  # A filter refers to the row above, so each strip is decoded below that row, unfiltered.
    for top in range(0, image.height, rows):
        count = min(rows, image.height - top)
        filtered = inflater.decompress(compressed, count * row_bytes)
        compressed = inflater.unconsumed_tail
        if len(filtered) < count * row_bytes:
            raise UnusableImageError("the image cannot be decoded: its file is truncated")
        stored = zlib.compress(above + filtered, level=0)
        strip = Image.frombytes(image.mode, (image.width, count + 1), stored, "zip", image.mode)
        strip.info = image.info
        above = b"\0" + strip.crop((0, count, image.width, count + 1)).tobytes()
        yield strip.crop((0, 1, image.width, count + 1))


def _pixel_data(data: bytes, at: int) -> bytes:
    joined = bytearray()
    while at + _CHUNK_HEADER.size <= len(data):
        length, kind = _CHUNK_HEADER.unpack_from(data, at)
        if kind != b"IDAT":
            break
        at += _CHUNK_HEADER.size
        joined += memoryview(data)[at : at + length]
        at += length + _CRC_BYTES
    return bytes(joined)
