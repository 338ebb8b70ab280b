"""Decodes an audio file to 16 kHz mono, a few seconds at a time."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from stoker.audio.limits import refusal
from stoker.errors import RequestError
from stoker.models.extras import install_command

AudioSource = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


def require_decoder() -> None:
    try:
        import av  # noqa: F401
    except ImportError as error:
        state = "is not installed; to add it" if error.name == "av" else f"is broken ({error}); to fix it"
        raise RequestError(f"the audio extra {state}, run: {install_command('audio')}", param="file") from None


class AudioFile:
    """An iterator over a file's samples, in float32 chunks. It raises RequestError when it comes to a fault.

    The first chunk is decoded at once, so the constructor reports most faults. An open file is read from its start,
    and is left open.
    """

    duration: float | None  # in seconds, as the header states it or the file's size suggests

    def __init__(self, source: AudioSource) -> None:
        require_decoder()
        from stoker.audio.resampling import mono_chunks
        from stoker.audio.track import SoundTrack

        with ExitStack() as stack:
            track = stack.enter_context(closing(SoundTrack(_seekable(source, stack))))
            self.duration = track.duration
            self._chunks = stack.enter_context(closing(mono_chunks(track.frames())))
            self._first = next(self._chunks, None)
            if self._first is None:
                raise refusal("has no samples")
            self._stack = stack.pop_all()

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return self

    def __next__(self) -> NDArray[np.float32]:
        first, self._first = self._first, None
        try:
            return next(self._chunks) if first is None else first
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._first = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _seekable(source: AudioSource, stack: ExitStack) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)  # It shares bytes, and copies a buffer that the caller could change.
    if isinstance(source, str | os.PathLike):
        try:
            source = stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise refusal(f"{str(source)[:200]!r} cannot be opened: {getattr(error, 'strerror', error)}") from None
    if isinstance(source, io.TextIOBase) or not hasattr(source, "seekable"):
        raise refusal(f"must be a path, bytes or a file opened in binary mode, not {type(source).__name__}")
    if source.closed:
        raise refusal("is closed")
    if source.seekable():
        return source
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, copy)  # An MP4 file's index may come last, so a pipe cannot be decoded as it arrives.
    return copy
