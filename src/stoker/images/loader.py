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

from stoker.images import limits
from stoker.images.allowlist import MediaAllowlist
from stoker.images.decoding import Decoder
from stoker.images.input import ImageInput
from stoker.images.limits import UnusableImageError
from stoker.images.processors import ImageProcessor, Layout
from stoker.semaphore import SizeClassSemaphore

MAX_CACHE_BYTES = 64 << 20
# A decoded image can take thousands of times the memory of its file.
_decoding = SizeClassSemaphore(small=1 << 20)  # bytes


class ProcessedImage(NamedTuple):
    source: ImageInput
    layout: Layout
    hash: int  # 64 bits, over the file and its preprocessing settings
    cost: int  # roughly the bytes that preprocessing it goes through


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
        deadline = time.monotonic() + limits.FETCH_TIMEOUT
        processed = []
        file_bytes = pixels = tile_bytes = 0
        for image in images:
            data = image.read(self._allowlist, deadline)
            with image.as_request_errors():
                decoder = Decoder(data)
                size = decoder.size
                layout = self.processor.layout(size, image.low_detail)
                own_tile_bytes = layout.tiles * math.prod(layout.tile) * 3 * np.float32().nbytes
                cost = max(decoder.plan(layout.first_width), 4 * math.prod(size), own_tile_bytes)
                file_bytes += len(data)
                if file_bytes > limits.MAX_TOTAL_BYTES:
                    raise _over_limit(f"{limits.MAX_TOTAL_BYTES >> 20} MiB of images")
                pixels += math.prod(size)
                if pixels > limits.MAX_TOTAL_PIXELS:
                    raise _over_limit(f"{limits.MAX_TOTAL_PIXELS:,} pixels")
                tile_bytes += copies * own_tile_bytes
                if tile_bytes > limits.MAX_TILE_BYTES:
                    raise _over_limit(f"{limits.MAX_TILE_BYTES >> 20} MiB of image tiles, counted once for each choice")
            digest = hashlib.sha256(repr((self.processor, layout)).encode())
            digest.update(data)
            processed.append(ProcessedImage(image, layout, int.from_bytes(digest.digest()[:8]), cost))
        return processed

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
