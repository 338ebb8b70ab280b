"""Preprocesses images for one model. The headers decide the prompt's text, so pixels can be decoded last."""

import hashlib
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from stoker.errors import RequestError
from stoker.images import limits
from stoker.images.allowlist import MediaAllowlist
from stoker.images.decoding import Decoder
from stoker.images.input import ImageInput
from stoker.images.limits import UnusableImageError
from stoker.images.processors import ImageProcessor, Layout
from stoker.protocol.request import MAX_TILE_TOKENS
from stoker.request_warnings import warn
from stoker.semaphore import SizeClassSemaphore

MAX_CACHE_BYTES = 64 << 20
# A decoded image can take thousands of times the memory of its file.
_decoding = SizeClassSemaphore(small=1 << 20)  # bytes


class ProcessedImage(NamedTuple):
    source: ImageInput
    layout: Layout
    hash: int  # 64 bits, over the file and its preprocessing settings
    cost: int  # roughly the bytes that preprocessing it goes through


class _Budget:
    """The limits on all images of one conversation."""

    def __init__(self, copies: int) -> None:
        self.deadline = time.monotonic() + limits.FETCH_TIMEOUT
        self._copies = copies
        self._file_bytes = self._pixels = self._tile_bytes = 0

    def spend(self, *, file_bytes: int = 0, pixels: int = 0, tile_bytes: int = 0) -> None:
        self._file_bytes += file_bytes
        self._pixels += pixels
        self._tile_bytes += self._copies * tile_bytes
        if self._file_bytes > limits.MAX_TOTAL_BYTES:
            raise _over_limit(f"{limits.MAX_TOTAL_BYTES >> 20} MiB of images")
        if self._pixels > limits.MAX_TOTAL_PIXELS:
            raise _over_limit(f"{limits.MAX_TOTAL_PIXELS:,} pixels")
        if self._tile_bytes > limits.MAX_TILE_BYTES:
            raise _over_limit(f"{limits.MAX_TILE_BYTES >> 20} MiB of image tiles, counted once for each choice")


class ImageLoader:
    """Caches recent tiles, since every turn of a conversation sends its images again."""

    def __init__(self, processor: ImageProcessor, allowlist: MediaAllowlist) -> None:
        self._allowlist = allowlist
        self.processor = processor
        self._tiles = LRUCache[tuple[str, int], NDArray[np.uint8]](MAX_CACHE_BYTES, lambda tiles: tiles.nbytes)
        self._lock = threading.Lock()

    def load(self, images: Sequence[ImageInput], copies: int = 1) -> list[ProcessedImage]:
        """Reads the files and checks the limits. The tiles count `copies` times, as they do in the queue."""
        if len(images) > limits.MAX_COUNT:
            with images[limits.MAX_COUNT].as_request_errors():
                raise _over_limit(f"{limits.MAX_COUNT} images")
        budget = _Budget(copies)
        return [self._load(image, budget) for image in images]

    def unusable(self, images: Sequence[ImageInput], salt: str | None) -> dict[ImageInput, str]:
        """Returns the reason for each image that would be refused. With a `salt`, it also decodes the pixels."""
        budget = _Budget(copies=1)
        reasons = dict.fromkeys(images[limits.MAX_COUNT :], str(_over_limit(f"{limits.MAX_COUNT} images")))
        for image in images[: limits.MAX_COUNT]:
            try:
                processed = self._load(image, budget)
                if salt is not None:
                    self.pixels(processed, salt)
            except RequestError as error:
                if error.code != "invalid_image":
                    raise
                reasons[image] = image.fault
        return reasons

    def _load(self, image: ImageInput, budget: _Budget) -> ProcessedImage:
        with image.as_request_errors():
            budget.spend()  # Once a limit is passed, no more files are read.
            data = image.read(self._allowlist, budget.deadline)
            budget.spend(file_bytes=len(data))
            decoder = Decoder(data)
            pixels = math.prod(decoder.size)
            layout = self.processor.layout(decoder.size, image.low_detail)
            tile_bytes = layout.tiles * math.prod(layout.tile) * 3 * np.float32().nbytes
            cost = max(decoder.plan(layout.first_width), 4 * pixels, tile_bytes)
            budget.spend(pixels=pixels, tile_bytes=tile_bytes)
        if not image.low_detail and self.processor.is_capped(decoder.size):
            sizes = " by ".join(map(str, layout.tile))
            reason = f"an image may take at most {MAX_TILE_TOKENS} tokens"
            warn("lowered_value", image.name, f"{image.name} was scaled down to {sizes} pixels, because {reason}")
        digest = hashlib.sha256(repr((self.processor, layout)).encode())
        digest.update(data)
        return ProcessedImage(image, layout, int.from_bytes(digest.digest()[:8]), cost)

    def pixels(self, image: ProcessedImage, salt: str) -> NDArray[np.uint8]:
        """Returns [tiles, channels, height, width]. The cache is per salt, so timing leaks nothing across salts."""
        with self._lock:
            tiles = self._tiles.get((salt, image.hash))
        if tiles is None:
            with _decoding.slot(image.cost), image.source.as_request_errors():
                decoder, layout = Decoder(image.source.read()), image.layout
                tiles = self.processor.cut(decoder.decode(layout.first_width, self.processor.resample), layout)
            with self._lock, suppress(ValueError):  # the tiles are larger than the cache
                self._tiles[salt, image.hash] = tiles
        return tiles

    def forget(self) -> None:
        with self._lock:
            self._tiles.clear()


def _over_limit(limit: str) -> UnusableImageError:
    return UnusableImageError(f"a conversation may have at most {limit}")
