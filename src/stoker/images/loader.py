"""A request's images as one model sees them. Their headers tell the prompt's text; pixels are decoded last."""

import hashlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.images import limits
from stoker.images.allowlist import MediaAllowlist
from stoker.images.decoding import decode, measure
from stoker.images.input import ImageInput
from stoker.images.limits import UnusableImageError
from stoker.images.processors import Layout, Processor

_REMEMBERED_BYTES = 64 << 20
# A decoded image can take hundreds of times the memory of its file.
_decoding = threading.BoundedSemaphore(2)


class ProcessedImage(NamedTuple):
    source: ImageInput
    layout: Layout
    hash: int  # 64 bits, of the whole file and of all that is done to it


class ImageLoader:
    """It remembers the newest images' tiles, since every turn of a conversation brings its images again."""

    def __init__(self, processor: Processor, allowlist: MediaAllowlist) -> None:
        self._allowlist = allowlist
        self.processor = processor
        self._remembered: OrderedDict[tuple[str, int], NDArray[np.uint8]] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, images: Sequence[ImageInput], copies: int = 1) -> list[ProcessedImage]:
        """`copies` is how often the engine will be sent their tiles."""
        if len(images) > limits.MAX_COUNT:
            raise _too_much(f"{limits.MAX_COUNT} images").named(images[limits.MAX_COUNT].name)
        deadline = time.monotonic() + limits.MAX_FETCH_SECONDS
        processed, file_bytes, pixels, tile_bytes = [], 0, 0, 0
        for image in images:
            data = image.read(self._allowlist, deadline)
            with image.blamed():
                size = measure(data)
                layout = self.processor.layout(size, image.low_detail)
                if (file_bytes := file_bytes + len(data)) > limits.MAX_TOTAL_BYTES:
                    raise _too_much(f"{limits.MAX_TOTAL_BYTES >> 20} MiB of images")
                if (pixels := pixels + math.prod(size)) > limits.MAX_TOTAL_PIXELS:
                    raise _too_much(f"{limits.MAX_TOTAL_PIXELS:,} pixels")
                tile_bytes += copies * layout.tiles * math.prod(layout.tile) * 3 * np.float32().nbytes
                if tile_bytes > limits.MAX_TILE_BYTES:
                    raise _too_much(f"{limits.MAX_TILE_BYTES >> 20} MiB of image tiles, counted once for each choice")
            digest = hashlib.sha256(repr((self.processor, layout)).encode())
            digest.update(data)
            processed.append(ProcessedImage(image, layout, int.from_bytes(digest.digest()[:8])))
        return processed

    def pixels(self, image: ProcessedImage, salt: str) -> NDArray[np.float32]:
        """[tiles, channels, height, width]. Under another salt, not even the time tells that a image is known."""
        with self._lock:
            tiles = self._remembered.get(key := (salt, image.hash))
        if tiles is None:
            with _decoding, image.source.blamed():
                tiles = self.processor.cut(decode(image.source.read()), image.layout)
        with self._lock:
            self._remembered[key] = tiles
            self._remembered.move_to_end(key)
            while sum(kept.nbytes for kept in self._remembered.values()) > _REMEMBERED_BYTES:
                self._remembered.popitem(last=False)
        return self.processor.normalized(tiles)

    def forget(self) -> None:
        with self._lock:
            self._remembered.clear()


def _too_much(limit: str) -> UnusableImageError:
    return UnusableImageError(f"a conversation may have at most {limit}")
