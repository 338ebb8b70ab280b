"""Opens the audio that a caller gave: a file in any form, or an array of samples."""

import os
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from stoker.audio.decoding import AudioFile
from stoker.audio.windows import Samples
from stoker.checks import require
from stoker.models.speech import SAMPLE_RATE

_CHUNK = 10 * SAMPLE_RATE
_MAX_SAMPLE = 16  # Mixing and resampling can exceed 1, but larger values are those of integers that were not scaled.


class Audio(Protocol):
    duration: float | None  # in seconds; a file's header may be wrong about it

    def __iter__(self) -> Iterator[Samples]: ...
    def close(self) -> None: ...


class _Array:
    def __init__(self, given: Any) -> None:
        samples = np.asarray(given)
        require(samples.ndim == 1, "audio", f"must have one dimension, for one channel, not the shape {samples.shape}")
        require(samples.size, "audio", "has no samples")
        require(samples.dtype.kind == "f", "audio", f"must hold floats from -1 to 1, not {samples.dtype}")
        peak = max(-samples.min(), samples.max())
        require(peak <= _MAX_SAMPLE, "audio", f"must hold floats from -1 to 1, but reaches {peak:g}")
        # The samples are read after the call has returned, when the caller may have reused its buffer.
        self._samples = samples.astype(np.float32) if samples.flags.writeable else samples
        self.duration: float | None = len(samples) / SAMPLE_RATE

    def __iter__(self) -> Iterator[Samples]:
        for start in range(0, len(self._samples), _CHUNK):
            yield self._samples[start : start + _CHUNK].astype(np.float32, copy=False)

    def close(self) -> None:
        pass


def open_audio(given: Any) -> Audio:
    """Takes a path, bytes, a binary file, or an array or tensor of 16 kHz mono samples."""
    if isinstance(given, str | bytes | bytearray | memoryview | os.PathLike) or hasattr(given, "read"):
        return AudioFile(given)
    kinds = "a path, a file's bytes, a binary file or an array of 16 kHz samples"
    require(hasattr(given, "__array__"), "audio", f"must be {kinds}, not {type(given).__name__}")
    return _Array(given)
