"""What images may cost. Each limit is checked before any pixel is decoded."""

from stoker.errors import RequestError

MAX_BYTES = 32 << 20
MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # resampling takes memory for each pixel of a side, however thin the image is

# For all the images of a request together, with those of the turns before it.
MAX_COUNT = 100
MAX_TOTAL_BYTES = 128 << 20
MAX_TOTAL_PIXELS = 1_000_000_000
MAX_TILE_BYTES = 512 << 20
MAX_FETCH_SECONDS = 30

_SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/webp": b"RIFFWEBP",
    "image/gif": b"GIF8",
}


class UnusableImageError(Exception):
    """Why a image is refused, from code that does not know what the caller calls it."""

    def named(self, name: str) -> RequestError:
        return RequestError(f"Invalid {name}: {self}", param=name, code="invalid_image")


def media_type(data: bytes) -> str:
    """By the file's first bytes. What a client declares is often wrong."""
    start = data[:4] + data[8:12] if data.startswith(b"RIFF") else data[:8]
    for kind, signature in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    raise UnusableImageError("it is not a PNG, JPEG, WebP or GIF image")


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise UnusableImageError(f"the image is over {MAX_BYTES >> 20} MiB")


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise UnusableImageError(
            f"the image is {width} by {height} pixels, and may have 1 to {MAX_PIXELS:,}, at most {MAX_SIDE:,} on a side"
        )
