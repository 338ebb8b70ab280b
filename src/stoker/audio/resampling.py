"""Turns decoded frames of any format into chunks of 16 kHz mono."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import cast

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from stoker.audio import limits
from stoker.audio.limits import refusal
from stoker.models.speech import SAMPLE_RATE

Samples = NDArray[np.float32]
_CHUNK_SECONDS = 5
_CHUNK_VALUES = 1 << 19  # in all channels
_FILTER_SAMPLES = 1 << 13


def mono_chunks(frames: Iterable[av.AudioFrame]) -> Generator[Samples, None, None]:
    total = 0
    runs = groupby(frames, lambda frame: (frame.sample_rate, frame.layout, frame.format.name))
    for changes, ((rate, layout, _), run) in enumerate(runs):
        limits.check_format(rate, layout.nb_channels)
        if changes > limits.MAX_FORMAT_CHANGES:
            raise refusal(f"changes its sample rate or channels more than {limits.MAX_FORMAT_CHANGES} times")
        chunks = map(_mono, _joined(run, min(rate * _CHUNK_SECONDS, _CHUNK_VALUES // layout.nb_channels)))
        for chunk in chunks if rate == SAMPLE_RATE else _resampled(chunks, rate):
            total += len(chunk)
            limits.check_duration(total / SAMPLE_RATE)
            yield chunk


def _joined(frames: Iterable[av.AudioFrame], samples: int) -> Iterator[av.AudioFrame]:
    """A codec's frames are so short that converting each would take longer than decoding it."""
    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # The queue would refuse timestamps that a container has rounded.
        fifo.write(frame)
        while fifo.samples >= samples and (joined := fifo.read(samples)):
            yield joined
    if rest := fifo.read():
        yield rest


def _mono(frame: av.AudioFrame) -> Samples:
    """Averages the channels. FFmpeg's own downmix needs a known layout, and makes floats louder."""
    values = frame.to_ndarray()
    channels = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f" and not np.abs(values).max() <= limits.MAX_AMPLITUDE:
        raise refusal("is damaged: it has samples that are NaN, infinite or far out of range")
    mono: Samples = channels[0].astype(np.float32)
    for channel in channels[1:]:
        mono += channel
    full_scale = 1 if values.dtype.kind == "f" else 2 ** (frame.format.bits - 1)
    mono /= np.float32(full_scale * len(channels))
    return mono - 1 if values.dtype.kind == "u" else mono


def _resampled(chunks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    """Only the garbage collector frees a filter graph, so this one has no threads and keeps its buffers small."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add("abuffer", sample_rate=str(rate), sample_fmt="flt", channel_layout="mono")
    graph.link_nodes(source, graph.add("aresample", str(SAMPLE_RATE)), graph.add("abuffersink")).configure()
    for chunk in chain(chunks, [None]):
        parts = []
        for frame in [None] if chunk is None else _short_frames(chunk, rate):
            graph.push(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    parts.append(_mono(cast(av.AudioFrame, graph.pull())))
        if parts:
            yield np.concatenate(parts)


def _short_frames(chunk: Samples, rate: int) -> Iterator[av.AudioFrame]:
    for start in range(0, len(chunk), step := min(rate, _FILTER_SAMPLES)):
        frame = av.AudioFrame.from_ndarray(chunk[None, start : start + step], "flt", "mono")
        frame.sample_rate = rate
        yield frame
