"""Runs of a prompt whose rows come from elsewhere than their tokens: pictures, and embeddings that a client gives."""

import hashlib
from collections import OrderedDict
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stoker.engine.serving.refusals import require, require_absent
from stoker.errors import RequestError
from stoker.runtimes.base import Capabilities, InputEmbeds, Runtime, Vision, VisionEncoder
from stoker.wire.messages import IMAGE, GenerateRequest, MediaItem, MultimodalInputs

_VIEWED_BYTES = 64 << 20
_MEDIA = "multimodal_inputs"
_UNREAD_OF_ALL = ("mrope_positions", "mrope_position_delta", "mrope_position_delta_scalar")
_UNREAD_OF_EACH = ("feature_shm", "encoded", "encoded_deepstack", "encode_handshake")


class MultimodalSpan(NamedTuple):
    first: int
    end: int
    content_hash: int
    source: NDArray[np.float32]  # the rows, or the pixels of a tile
    tile: int | None = None  # its number within its picture
    bidirectional: bool = False


def read_inlays(request: GenerateRequest, capabilities: Capabilities, prompt_length: int) -> list[MultimodalSpan]:
    """In order of position. Raises RequestError."""
    media = request.multimodal_inputs
    if request.input_embeds is not None:
        require(not (media and media.mm_items), _MEDIA, "cannot be combined with input_embeds")
        return _embeddings(request.input_embeds, capabilities)
    inlays = _pictures(media, capabilities.vision) if media and media.mm_items else []
    edges = [0, *(edge for inlay in inlays for edge in (inlay.first, inlay.end)), prompt_length]
    require(edges == sorted(edges), _MEDIA, "must have its offsets in order, apart, and within the prompt")
    return inlays


def span_end(inlays: list[MultimodalSpan], start: int, end: int) -> int:
    """A tile begins a span, so that a step views few of them. A joint one is never cut."""
    for inlay in inlays:
        if inlay.tile is not None and start < inlay.first < end:
            return inlay.first
        if inlay.bidirectional and inlay.first <= start and end < inlay.end:
            return inlay.end
    return end


class EncoderCache:
    """It remembers the newest tiles, since a cached prefix often ends inside one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._viewed: OrderedDict[tuple[str, int, int | None], NDArray[np.float32]] = OrderedDict()
        self.tiles_viewed = 0

    def input_embeds(self, inlays: list[MultimodalSpan], salt: str, start: int, end: int) -> list[InputEmbeds]:
        return [
            InputEmbeds(
                max(0, first - start), self._rows(inlay, salt)[max(0, start - first) : end - first], inlay.bidirectional
            )
            for inlay in inlays
            if (first := inlay.first) < end and inlay.end > start
        ]

    def forget(self) -> None:
        self._viewed.clear()

    def _rows(self, inlay: MultimodalSpan, salt: str) -> NDArray[np.float32]:
        if inlay.tile is None:
            return inlay.source
        if (rows := self._viewed.pop(key := (salt, inlay.content_hash, inlay.tile), None)) is None:
            rows = cast(VisionEncoder, self._runtime).encode_tile(inlay.source)
            self.tiles_viewed += 1
            while self._viewed and (len(self._viewed) + 1) * rows.nbytes > _VIEWED_BYTES:
                self._viewed.popitem(last=False)
        self._viewed[key] = rows
        return rows


def _embeddings(given: list[list[float]], capabilities: Capabilities) -> list[MultimodalSpan]:
    """One for each block, so that prompts which begin alike share their pages."""
    width, block = capabilities.hidden_size, capabilities.block_tokens
    require(all(len(row) == width for row in given), "input_embeds", f"must have {width} numbers for each position")
    with np.errstate(over="ignore"):
        rows = np.array(given, np.float32)
    require(bool(np.isfinite(rows).all()), "input_embeds", "must hold finite numbers")
    parts = ((first, rows[first : first + block]) for first in range(0, len(rows), block))
    return [MultimodalSpan(first, first + len(part), _digest(part.tobytes()), part) for first, part in parts]


def _pictures(media: MultimodalInputs, vision: Vision | None) -> list[MultimodalSpan]:
    if vision is None:
        raise RequestError("This model cannot see images", param=_MEDIA, code="unsupported_parameter")
    require_absent(media, _UNREAD_OF_ALL, f"{_MEDIA}.")
    return [inlay for item in media.mm_items for inlay in _tiles(item, vision)]


def _tiles(item: MediaItem, vision: Vision) -> list[MultimodalSpan]:
    require(item.modality == IMAGE, _MEDIA, "can hold images, but neither video nor audio")
    require_absent(item, _UNREAD_OF_EACH, f"{_MEDIA}.")
    offsets, feature = item.offsets or [], item.feature
    fitting = all(last - first + 1 == vision.tile_tokens for first, last in offsets)
    require(bool(offsets) and fitting, _MEDIA, f"must have offsets of {vision.tile_tokens} positions each")
    shape = (len(offsets), *vision.tile_shape)
    if feature is None or feature.shape[-4:] != shape or any(size != 1 for size in feature.shape[:-4]):
        raise RequestError(f"{_MEDIA} must have a feature of shape {list(shape)}", param=_MEDIA)
    try:
        pixels = feature.floats().reshape(shape)
    except ValueError as error:
        raise RequestError(f"Invalid {_MEDIA}: {error}", param=_MEDIA) from None
    content_hash = _digest(feature.data) if item.hash is None else item.hash % 2**64
    return [
        MultimodalSpan(first, last + 1, content_hash, pixels[tile], tile, vision.bidirectional)
        for tile, (first, last) in enumerate(offsets)
    ]


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
