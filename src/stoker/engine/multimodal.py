"""Input embeddings that replace a prompt's own: those of images and audio, and those that a client supplies."""

import hashlib
from contextlib import suppress
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from stoker.checks import require
from stoker.errors import RequestError
from stoker.models.speech import Speech
from stoker.protocol.request import ImageTiles
from stoker.runtimes.base import Capabilities, InputEmbeds, Runtime, Vision, VisionEncoder

_MAX_CACHED_BYTES = 64 << 20


class PlaceholderRange(NamedTuple):
    """The prompt positions that are filled by one image tile, one window of audio or one block of given embeddings."""

    start: int
    end: int
    content_hash: int
    source: NDArray[Any]  # the tile's pixels, the samples or the embeddings
    tile: int | None = None  # the tile's index in its image
    bidirectional: bool = False
    levels: NDArray[np.float32] | None = None  # those of the tile's image
    columns: int = 0  # the tokens in each of the tile's rows, if the model has multimodal RoPE


def placeholder_ranges(
    images: list[ImageTiles] | None, input_embeds: list[list[float]] | None, capabilities: Capabilities
) -> list[PlaceholderRange]:
    """Returns the ranges in order of position, or raises RequestError."""
    if input_embeds is not None:
        require(not images, "images", "cannot be combined with input_embeds")
        return _embedding_ranges(input_embeds, capabilities)
    if not images:
        return []
    if capabilities.vision is None:
        raise RequestError("This model takes no images", param="images", code="unsupported_parameter")
    return [placeholder for image in images for placeholder in _tile_ranges(image, capabilities.vision)]


def audio_range(samples: NDArray[np.float32], speech: Speech) -> PlaceholderRange:
    fits = samples.ndim == 1 and 0 < len(samples) <= speech.window_samples
    require(fits, "audio", f"must be 1 to {speech.window_samples} samples of one channel")
    require(np.isfinite(samples).all(), "audio", "must hold finite numbers")
    return PlaceholderRange(0, speech.audio_positions, _content_hash(samples), samples)


def chunk_end(ranges: list[PlaceholderRange], start: int, end: int) -> int:
    """Ends a prefill chunk before the next tile, to encode few in one step, or extends it over a bidirectional tile."""
    for placeholder in ranges:
        if placeholder.tile is not None and start < placeholder.start < end:
            return placeholder.start
        if placeholder.bidirectional and placeholder.start <= start and end < placeholder.end:
            return placeholder.end
    return end


def mrope_positions(ranges: list[PlaceholderRange], start: int, end: int) -> NDArray[np.int32] | None:
    """Returns multimodal RoPE's [time, row, column] for the tokens from `start` to `end`, or None before any image.

    An image's tokens count rows and columns from the position of the first. The text after it continues from the
    longer side's end.
    """
    images = [one for one in ranges if one.columns and one.start < end]
    if not images:
        return None
    positions = np.arange(start, end, dtype=np.int32)[:, None].repeat(3, 1)
    shift = 0  # how far the text's positions lag behind its indices
    for image in images:
        count = image.end - image.start
        saved = count - max(image.columns, count // image.columns)
        if (first := max(start, image.start)) < image.end:
            rows, columns = np.divmod(np.arange(first, min(end, image.end)) - image.start, image.columns)
            own = np.stack([np.zeros_like(rows), rows, columns], 1) + image.start - shift
            positions[first - start : first - start + len(own)] = own
        positions[max(0, image.end - start) :] -= saved
        shift += saved
    return positions


class EncoderCache:
    """Runs the vision encoder, and caches recent tiles because a cached prefix often ends inside one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tiles = LRUCache[tuple[str, int, int], NDArray[np.float32]](_MAX_CACHED_BYTES, lambda rows: rows.nbytes)
        # A sequence keeps its tile alive from one prefill chunk to the next, even if the cache has no room for it.
        self._in_use = WeakValueDictionary[tuple[str, int, int], NDArray[np.float32]]()
        self.tiles_encoded = 0

    def input_embeds(self, ranges: list[PlaceholderRange], salt: str, start: int, end: int) -> list[InputEmbeds]:
        embeds = []
        for placeholder in ranges:
            if placeholder.start < end and placeholder.end > start:
                rows = self._embeddings(placeholder, salt)[max(0, start - placeholder.start) : end - placeholder.start]
                embeds.append(InputEmbeds(max(0, placeholder.start - start), rows, placeholder.bidirectional))
        return embeds

    def clear(self) -> None:
        self._tiles.clear()
        self._in_use.clear()

    def _embeddings(self, placeholder: PlaceholderRange, salt: str) -> NDArray[np.float32]:
        if placeholder.tile is None:
            return placeholder.source
        key = (salt, placeholder.content_hash, placeholder.tile)
        if (rows := self._tiles.get(key, self._in_use.get(key))) is None:
            rows = cast(VisionEncoder, self._runtime).encode_tile(normalized(placeholder.source, placeholder.levels))
            self.tiles_encoded += 1
            self._in_use[key] = rows
            with suppress(ValueError):  # The tile is larger than the whole cache.
                self._tiles[key] = rows
        return rows


def normalized(tile: NDArray[Any], levels: NDArray[np.float32] | None) -> NDArray[np.float32]:
    if levels is None:
        return tile
    return np.stack([values.take(channel) for values, channel in zip(levels, tile, strict=True)])


def _embedding_ranges(given: list[list[float]], capabilities: Capabilities) -> list[PlaceholderRange]:
    """Each KV block gets its own range and hash, so that prompts with a common prefix share their blocks."""
    width = capabilities.hidden_size
    require(all(len(row) == width for row in given), "input_embeds", f"must have {width} numbers for each position")
    with np.errstate(over="ignore"):
        rows = np.array(given, np.float32)
    require(np.isfinite(rows).all(), "input_embeds", "must hold finite numbers")
    ranges = []
    for start in range(0, len(rows), capabilities.block_tokens):
        part = rows[start : start + capabilities.block_tokens]
        ranges.append(PlaceholderRange(start, start + len(part), _content_hash(part), part))
    return ranges


def _content_hash(values: NDArray[np.float32]) -> int:
    return int.from_bytes(hashlib.sha256(values.tobytes()).digest()[:8])


def _tile_ranges(image: ImageTiles, vision: Vision) -> list[PlaceholderRange]:
    tile_shape = image.pixels.shape[-3:] if vision.any_size else vision.tile_shape
    tokens = vision.tokens_of(tile_shape)
    require(tokens, "images", f"must have tiles of 1 to {vision.tile_tokens} tokens of shape {list(vision.tile_shape)}")
    fitting = all(last - first + 1 == tokens for first, last in image.offsets)
    require(image.offsets and fitting, "images", f"must have offsets of {tokens} positions each")
    shape = (len(image.offsets), *tile_shape)
    shaped = image.pixels.shape[-4:] == shape and all(size == 1 for size in image.pixels.shape[:-4])
    require(shaped, "images", f"must have a feature of shape {list(shape)}")
    table = [vision.tile_shape[0], 256]
    require(image.levels is None or list(image.levels.shape) == table, "images", f"must have levels of shape {table}")
    pixels = image.pixels.reshape(shape)
    columns = tile_shape[2] // vision.tile_shape[2] if vision.mrope else 0
    return [
        PlaceholderRange(first, last + 1, image.hash, pixels[tile], tile, vision.bidirectional, image.levels, columns)
        for tile, (first, last) in enumerate(image.offsets)
    ]
