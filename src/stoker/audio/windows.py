"""Cuts a stream of samples into windows that can be transcribed independently, and leaves out the silence.

Everything here depends only on the samples, and uses only arithmetic whose bits are the same on every machine.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stoker.portable_math import mean_rows

Samples = NDArray[np.float32]  # 16 kHz mono
Band = NDArray[np.float64]  # filtered samples at 4 kHz
Levels = NDArray[np.float64]  # a power for each frame

FRAME = 320  # samples, which is 20 ms

# These lengths are in frames.
_SYLLABLE = 7  # Anything shorter than half of this is a click.
_STEADY = 100  # A level that lasts this long is background.
_PAUSE = 15  # A cut goes in the middle of the quietest stretch of this length.
_CUT_RANGE = 250  # A window is cut within this much of its limit.
_MARGIN = 25  # At least this much is kept around a sound, since a word may begin or end below the background.

_ABOVE_BACKGROUND = 2.0  # Steady noise stays below this ratio.
_INAUDIBLE = 1e-10  # about the level of the rounding to 16 bits


class Window(NamedTuple):
    """The audio from `start` to `end`, counted in samples. `samples` lacks the silence at the end, so may be empty."""

    start: int
    end: int
    samples: Samples


def cut_windows(chunks: Iterable[Samples], limit: int, start: int = 0) -> Iterator[Window]:
    """Yields windows that cover the audio, each with at most `limit` samples. It reads about one window ahead."""
    source = iter(chunks)
    held = np.empty(0, np.float32)
    while len(held := _filled(held, source, limit + 1)):
        kept, length = _first_window(held[:limit], more=len(held) > limit)
        yield Window(start, start + length, held[:kept].copy())
        start, held = start + length, held[length:]


def _filled(held: Samples, source: Iterator[Samples], wanted: int) -> Samples:
    parts, count = [held], len(held)
    while count < wanted and (chunk := next(source, None)) is not None:
        parts.append(chunk)
        count += len(chunk)
    return np.concatenate(parts) if len(parts) > 1 else held


def _first_window(samples: Samples, *, more: bool) -> tuple[int, int]:
    """Returns how many samples to transcribe, and how many the window covers."""
    band = _speech_band(samples)
    levels, sounds = _levels(band), np.flatnonzero(_sounds(band))
    if not len(sounds):  # A sound that begins at the very end shows only with what follows it.
        return 0, len(samples) - (min(_STEADY, len(levels) // 2) * FRAME if more else 0)
    if sounds[0] > 2 * _MARGIN:  # The model must begin its first segment within a second.
        return 0, int(sounds[0] - _MARGIN) * FRAME
    cut = len(levels)
    if more:
        # Of pauses that are about equally quiet, the last wins, because fewer windows take less time.
        frames = np.arange(max(cut - _CUT_RANGE, cut // 2), cut - _PAUSE // 2)
        cut = _quietest(levels, frames, 4 + (frames[-1] + 1 - frames) / len(frames))
    length = min(cut * FRAME, len(samples))
    return min(int(sounds[sounds < cut].max(initial=0) + 2 * _MARGIN) * FRAME, length), length


def sound_after(samples: Samples, position: int) -> int:
    """Returns how many of the samples after `position` may hold speech."""
    return int(np.count_nonzero(_sounds(_speech_band(samples))[position // FRAME :])) * FRAME


def pause_near(samples: Samples, position: int) -> int:
    """Returns a quiet place near `position`, which must be within the samples. Only a clear pause moves it far."""
    levels, frame = _levels(_speech_band(samples)), position // FRAME
    frames = np.arange(max(0, frame - _MARGIN), min(frame + _MARGIN, len(levels)))
    return _quietest(levels, frames, 32 + np.square(frames - frame)) * FRAME


def _speech_band(samples: Samples) -> Band:
    """Keeps about 500 to 3,000 Hz, where speech is strong and hum, rumble and hiss are weak."""
    padded = np.pad(samples, (0, -len(samples) % FRAME), "edge").astype(np.float64)
    low = (padded[0::4] + padded[1::4] + padded[2::4] + padded[3::4]) / 4
    return np.diff(low, prepend=low[0])


def _without_tone(band: Band) -> Band:
    """Notches out the strongest tone. In a pure tone, a sample's neighbours add up to a fixed multiple of it."""
    neighbours = np.pad(band[:-2] + band[2:], 1)
    product, power = mean_rows(np.stack([neighbours * band, band * band], axis=1))
    return neighbours - band * (product / power if power else 0)


def _levels(band: Band) -> Levels:
    return mean_rows(np.square(band).reshape(-1, FRAME // 4).T)


def _sounds(band: Band) -> NDArray[np.bool_]:
    """Returns whether each frame may hold speech. The model understands speech under a far louder whine or hum."""
    return _above_background(_levels(band)) | _above_background(_levels(_without_tone(band)))


def _above_background(levels: Levels) -> NDArray[np.bool_]:
    """Speech rises and falls with each syllable. Silence, hum and noise do not, however loud they are."""
    smooth = np.sort(_around(levels, _SYLLABLE), axis=1)[:, _SYLLABLE // 2]
    # A frame's background is the highest level that holds through some whole stretch around it.
    span = min(_STEADY, len(smooth))
    lowest = sliding_window_view(smooth, span).min(axis=1)
    background = sliding_window_view(np.pad(lowest, span - 1), span).max(axis=1)
    threshold: Levels = _ABOVE_BACKGROUND * background + _INAUDIBLE
    return threshold < smooth


def _quietest(levels: Levels, frames: NDArray[np.int_], costs: NDArray[Any]) -> int:
    """Returns the one of `frames` at which a cut is least likely to split a word. `costs` multiply their loudness."""
    loudness = (mean_rows(_around(levels, _PAUSE).T) + mean_rows(_around(levels, 3).T))[frames]
    negligible = loudness.max() / 10_000 + _INAUDIBLE
    return int(frames[np.argmin((loudness + negligible) * costs)])


def _around(levels: Levels, width: int) -> Levels:
    """Returns a row for each frame, with the `width` levels that are centred on it."""
    return sliding_window_view(np.pad(levels, width // 2, "reflect"), width)
