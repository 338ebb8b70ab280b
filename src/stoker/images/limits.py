"""The limits and formats that are checked before any pixel is decoded."""

MAX_BYTES = 32 << 20
MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # resampling takes memory for each pixel of a side, however thin the image is
MAX_COPIED_PIXELS = 25_000_000  # a larger image is resampled in strips
MAX_DECODING_BYTES = 256_000_000

# These apply to all of a request's images together, including those of earlier turns.
MAX_COUNT = 100
MAX_TOTAL_BYTES = 128 << 20
MAX_TOTAL_PIXELS = 1_000_000_000
MAX_TILE_BYTES = 360 << 20  # as floats; the frontend and the engine each hold a quarter of that
FETCH_TIMEOUT = 30  # seconds

# These apply to all requests together.
MAX_FETCHES = 64
MAX_FETCHING_BYTES = 256 << 20

_SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/webp": b"RIFFWEBP",
    "image/gif": b"GIF8",
}


class UnusableImageError(Exception):
    """`ImageInput.as_request_errors` turns this into a RequestError that names the content part."""


def media_type(data: bytes) -> str:
    """Detects the type from the first bytes, since the declared type is often wrong."""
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
        allowed = f"1 to {MAX_PIXELS:,}, at most {MAX_SIDE:,} on a side"
        raise UnusableImageError(f"the image is {width} by {height} pixels, and may have {allowed}")
