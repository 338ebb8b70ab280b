"""Synthetic speech from espeak-ng, and audio files that PyAV writes."""

import io
import shutil
import subprocess
import wave
from functools import cache

import numpy as np

from tests.extras import lacking, need

RATE = 16_000
# Each has its container, its codec and the container's options.
FORMATS = {
    "wav": ("wav", "pcm_s16le", {}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "m4a": ("ipod", "aac", {}),
    "fragmented.mp4": ("mp4", "aac", {"movflags": "empty_moov+default_base_moof", "frag_duration": "1000000"}),
    "ogg": ("ogg", "vorbis", {}),
    "opus": ("ogg", "libopus", {}),
    "webm": ("webm", "libopus", {}),
    "live.webm": ("webm", "libopus", {"live": "1", "cluster_time_limit": "1000"}),
}


@cache
def speak(text, voice="en-us", words_per_minute=150):
    """Returns read-only float32 samples at 16 kHz, which a 16-bit file holds exactly."""
    if not shutil.which("espeak-ng"):
        lacking("espeak-ng is not installed")
    command = ["espeak-ng", "--stdout", "--stdin", "-b", "1", "-v", voice, "-s", str(words_per_minute)]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True, timeout=60).stdout
    with wave.open(io.BytesIO(output)) as file:
        rate, spoken = file.getframerate(), np.frombuffer(file.readframes(len(output)), "<i2")
    # Resampling in NumPy lets tests that decode no file run without PyAV. Whole seconds keep the transforms quick.
    seconds = -(-len(spoken) // rate)
    resampled = np.fft.irfft(np.fft.rfft(spoken / 32768, seconds * rate), seconds * RATE) * RATE / rate
    samples = (_pcm(resampled[: len(spoken) * RATE // rate]) / 32768).astype(np.float32)
    samples.flags.writeable = False
    return samples


def encoded(samples, format="wav", rate=RATE, *, codec=None, layout=None, file=None, **options):
    """Returns a file of one of `FORMATS`, at `rate`. `samples` are at 16 kHz, and may have a row for each channel.

    Keywords are options of the container. `file` is a path to write to, for options that need one.
    """
    need("av", "audio")
    import av

    container_format, usual_codec, usual_options = FORMATS[format]
    codec, rows = codec or usual_codec, np.atleast_2d(np.asarray(samples, np.float32))
    if codec == "vorbis" and len(rows) == 1:  # FFmpeg's own encoder writes only stereo.
        rows = np.repeat(rows, 2, axis=0)
    layout = layout or {1: "mono", 2: "stereo"}[len(rows)]
    buffer = io.BytesIO()
    with av.open(str(file) if file else buffer, "w", container_format, options=usual_options | options) as container:
        stream = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        container.start_encoding()
        for start in range(0, rows.shape[1], RATE):
            frame = av.AudioFrame.from_ndarray(rows[:, start : start + RATE].T.reshape(1, -1).copy(), "flt", layout)
            frame.sample_rate, frame.pts = RATE, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.read_bytes() if file else buffer.getvalue()


def _pcm(samples):
    return np.clip(np.round(samples * 32768), -32768, 32767)
