"""Whisper's log-mel spectrogram. Its transform is a small graph, so it has the same bits on every processor."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stoker._kernels import STRIP_ROWS
from stoker.graph.graph import Graph
from stoker.graph.operations import Floats, Matrix
from stoker.models.speech import FRAME_SAMPLES, SAMPLE_RATE
from stoker.portable_math import cos_turns, exp, log, log_each
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.layers.encoder import Encoder
from stoker.runtimes.native.weights.layouts import interleave

_FFT_SAMPLES = 400
_BINS = _FFT_SAMPLES // 2 + 1
_BATCH_FRAMES = 256
_LEAST_POWER = 1e-10
_DECADES = 8  # of power, below the window's largest
# Slaney's mel scale is linear up to this frequency and this mel, and then gains 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MEL = 1000, 15


class LogMel:
    def __init__(self, cpu: CpuBackend, mels: int, frames: int) -> None:
        self._frames = frames
        packs: list[Floats] = []

        def matrix(values: Floats) -> Matrix:
            offset = sum(pack.nbytes for pack in packs)
            packs.append(np.pad(values, [(0, -len(values) % STRIP_ROWS), (0, 0)]))
            return Matrix("F32", len(values), values.shape[1], offset)

        graph = Graph()
        real, imaginary = graph.linear(graph.input_embeds(graph.zeros(_FFT_SAMPLES)), list(map(matrix, _fourier())))
        power = graph.pointwise(real, times=real, plus=graph.pointwise(imaginary, times=imaginary))
        (self._output,) = graph.linear(power, [matrix(_mel_filters(mels))])
        graph.mark_output(self._output)
        weights = np.concatenate([interleave(pack.view(np.uint8), "F32") for pack in packs])
        self._encoder = Encoder(cpu, graph, cpu.compile(graph, weights))

    def __call__(self, samples: Floats) -> Floats:
        """Returns [frames, mels] for one window, which is filled up with silence."""
        padded = np.pad(np.pad(samples, (0, self._frames * FRAME_SAMPLES - len(samples))), _FFT_SAMPLES // 2, "reflect")
        frames = sliding_window_view(padded, _FFT_SAMPLES)[::FRAME_SAMPLES][: self._frames]
        batches = np.split(frames, range(_BATCH_FRAMES, self._frames, _BATCH_FRAMES))
        decades = np.concatenate([self._log_power(np.ascontiguousarray(batch)) for batch in batches])
        features: Floats = (np.maximum(decades, decades.max() - _DECADES) + 4) / 4
        return features

    def _log_power(self, frames: Floats) -> Floats:
        power = self._encoder.run(self._output, [0] * len(frames), [frames])
        return log_each(np.maximum(power, np.float32(_LEAST_POWER))) * np.float32(1 / log(10))


def _fourier() -> list[Floats]:
    """Returns the cosines and the sines of the discrete Fourier transform, each times the Hann window."""
    times = np.arange(_FFT_SAMPLES)
    cosines = np.array([cos_turns(time / _FFT_SAMPLES) for time in range(_FFT_SAMPLES)])
    phases = np.arange(_BINS)[:, None] * times
    shifts = 0, _FFT_SAMPLES // 4
    return [(cosines[(phases - shift) % _FFT_SAMPLES] * (1 - cosines) / 2).astype(np.float32) for shift in shifts]


def _mel_filters(count: int) -> Floats:
    """Returns triangles of equal area, which are evenly spaced in mels up to half of the sample rate."""
    growth = log(6.4) / 27
    highest = _KNEE_MEL + log(SAMPLE_RATE / 2 / _KNEE_HZ) / growth
    mels = [highest * index / (count + 1) for index in range(count + 2)]
    edges = _KNEE_HZ * np.array(
        [[mel / _KNEE_MEL if mel < _KNEE_MEL else exp((mel - _KNEE_MEL) * growth)] for mel in mels]
    )
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(_BINS) * (SAMPLE_RATE / _FFT_SAMPLES)
    triangles = np.maximum(0, np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)))
    return np.asarray(triangles * 2 / (high - low), np.float32)
