"""An audio file gives finite samples or a RequestError."""

from contextlib import suppress

import numpy as np

from stoker.audio.decoding import AudioFile
from stoker.errors import RequestError
from tests.fuzz.target import Target
from tests.speech import FORMATS, encoded

with suppress(ImportError):  # They need the extra. Only modules that are imported now are instrumented.
    from stoker.audio import resampling, track  # noqa: F401

_MAX_CHUNKS = 20  # A changed timestamp can stand for hours of silence.


def audio_file(_):
    def check(data):
        with suppress(RequestError), AudioFile(data) as file:
            for _, chunk in zip(range(_MAX_CHUNKS), file, strict=False):
                assert chunk.dtype == np.float32
                assert np.isfinite(chunk).all()

    tone = np.sin(np.arange(2000) / 10) / 4
    return Target(check, [encoded(tone, format) for format in FORMATS], [b"RF64", b"ID3\3\0\0", b"OggS\0", b"stsz"])
