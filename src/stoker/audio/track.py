"""Reads a sound track with FFmpeg, which skips most damage without an error, and looks for what is missing."""

import os
from collections.abc import Iterator
from typing import IO, cast

import av
from av.container import InputContainer

from stoker.audio import limits
from stoker.audio.headers import MAX_TRAILER_BYTES, check_sizes, read_at, tags_end
from stoker.audio.limits import refusal

_PCM = ["u8", "s16le", "s16be", "s24le", "s24be", "s32le", "s32be", "f32le", "f32be", "f64le", "alaw", "mulaw"]
_CODECS = ["aac", "alac", "flac", "mp3float", "opus", "vorbis", "adpcm_ima_wav", "adpcm_ms"]
_CODECS += [f"pcm_{name}" for name in _PCM]
_OPTIONS = {
    "format_whitelist": "wav,mp3,mov,flac,ogg,matroska",
    "codec_whitelist": ",".join(_CODECS),  # Opening a file would otherwise decode its video and cover art.
    "protocol_whitelist": "none",
}
_CLOCK_TOLERANCE = 0.1  # in seconds
_DURATION_TOLERANCE = 0.5  # for a whole container, whose duration a recorder may have taken from the wall clock
_MAX_FRAMING_BYTES = 300  # between two packets; an Ogg page's header has up to 282
_MAX_OFFSET = 1 << 40  # A file system may refuse to seek further.


class SoundTrack:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = size = file.seek(0, os.SEEK_END)
        if not size:
            raise refusal("is empty")
        check_sizes(file, size)
        self._container = container = _open(_Reader(file, size))
        try:
            self._stream = stream = _choose_stream(container)
            self.duration = self._stated = _duration(stream)
            if container.format.name == "mp3":
                # FFmpeg estimates a duration from the size where no header states one, and can be far off.
                # With no size to go by, it gives only the header's.
                with _open(_Reader(file, 1)) as sizeless:
                    self._stated = _duration(sizeless.streams.audio[0])
            limits.check_duration(self._stated or 0)
        except BaseException:
            container.close()
            raise

    def close(self) -> None:
        self._container.close()

    def frames(self) -> Iterator[av.AudioFrame]:
        decoder = self._stream.codec_context
        decoder.options = {"err_detect": "crccheck+explode"} if decoder.name == "flac" else {}
        decoder.thread_count = 1
        seconds, resume_at, is_mp3 = 0.0, 0, self._container.format.name == "mp3"
        try:
            for pause, packet in self._packets():
                if is_mp3 and (position := packet.pos) is not None:
                    if position >= resume_at and not bytes(packet).startswith(b"\xff"):  # A frame starts with that.
                        resume_at = self._end_of_filler(position, packet.size)
                    if position < resume_at:
                        continue
                frames = decoder.decode(packet)
                if pause and frames:
                    yield from _silence(pause, frames[0])
                    seconds += pause
                for frame in frames:
                    seconds += frame.samples / max(frame.sample_rate, 1)
                    yield frame
            yield from decoder.decode(None)
        except av.error.PatchWelcomeError:
            raise refusal(f"changes at {seconds:.1f} s to an encoding that cannot be decoded; convert it") from None
        except av.FFmpegError:
            raise refusal(f"is damaged or cut off at {seconds:.1f} s") from None

    def _end_of_filler(self, position: int, size: int) -> int:
        """Returns where the sound goes on after a packet that is not a frame, or 0 if that packet may be damage.

        An MP3 file may end in padding, and joined ones have tags between their frames.
        """
        if (end := tags_end(self._file, position)) > position:
            return end
        # Sound that is lost here shows against a stated duration.
        is_trailer = position + size >= self._size and (self._stated or size <= MAX_TRAILER_BYTES)
        return self._size if is_trailer else 0

    def _packets(self) -> Iterator[tuple[float, "av.Packet[av.AudioStream]"]]:
        """Yields the track's packets, each with the seconds for which the recording paused before it."""
        container, track = self._container, self._stream
        units = [float(stream.time_base or 0) for stream in container.streams]
        start = clock = (container.start_time or 0) / av.time_base
        ends = [start] * len(units)
        offset, largest, skipped = None, 0, False
        for packet in container.demux():
            if not packet.size:
                continue
            index, largest = packet.stream_index, max(largest, packet.size)
            if (position := packet.pos) is not None:
                skipped |= offset is not None and position - offset > _MAX_FRAMING_BYTES
                offset = max(offset or 0, position)
            if offset is not None:
                offset += packet.size
            begin = clock if packet.pts is None else packet.pts * units[index]
            end = begin + (packet.duration or 0) * units[index]
            ends[index] = max(ends[index], end)
            if index != track.index:
                continue
            pause = begin - clock if begin - clock > _CLOCK_TOLERANCE else 0
            # Time and bytes are both missing where the demuxer has searched for the next sound packet.
            if pause and skipped and clock > start:
                raise refusal(f"is damaged between {clock - start:.1f} s and {begin - start:.1f} s")
            limits.check_duration(pause)
            # Ogg has one timestamp for each page, so the missing time shows only after the next page.
            clock, skipped = end, skipped and container.format.name == "ogg"
            yield pause, cast("av.Packet[av.AudioStream]", packet)
        tolerance = _CLOCK_TOLERANCE if track.duration else _DURATION_TOLERANCE
        reached = (ends[track.index] if track.duration else max(ends)) - min(start, 0)
        if self._stated and reached < self._stated - tolerance:
            raise refusal(f"is damaged or cut off: it has {reached:.1f} s of the {self._stated:.1f} s that it states")
        # A live recording states no duration, and may stop within a packet.
        unread = self._size - (offset or self._size)
        if not self._stated and "webm" in container.format.name and unread > 2 * largest + MAX_TRAILER_BYTES:
            raise refusal(f"is damaged after {reached:.1f} s")


class _Reader:
    """Gives FFmpeg a position of its own, and no name to guess a format from."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def read(self, size: int) -> bytes:
        if self._position > _MAX_OFFSET:
            return b""
        data = read_at(self._file, self._position, size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int) -> int:
        base = (0, self._position, self._size)[whence]
        if base + offset < 0:
            return -1
        self._position = base + offset
        return self._position

    def tell(self) -> int:
        return self._position


def _open(reader: _Reader) -> InputContainer:
    try:
        return av.open(reader, "r", container_options=_OPTIONS, metadata_errors="replace")
    except av.FFmpegError:
        raise refusal("is damaged or cut off, or is not WAV, MP3, M4A, MP4, FLAC, Ogg or WebM") from None


def _choose_stream(container: InputContainer) -> av.AudioStream:
    """Returns the default track among those that can be decoded, or else the first of them."""
    if not (streams := container.streams.audio):
        raise refusal("has no sound track")
    names = [stream.codec_context.name if stream.codec_context else "unknown" for stream in streams]
    usable = [stream for stream, name in zip(streams, names, strict=True) if name in _CODECS]
    if not usable:
        raise refusal(f"has an unsupported codec ({names[0]}); convert it to AAC, FLAC, MP3, Opus, PCM or Vorbis")
    return max(usable, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default))


def _duration(stream: av.AudioStream) -> float | None:
    if stream.duration and stream.time_base:
        return max(float(stream.duration * stream.time_base), 0) or None
    assert isinstance(stream.container, InputContainer)
    return max((stream.container.duration or 0) / av.time_base, 0) or None


def _silence(seconds: float, like: av.AudioFrame) -> Iterator[av.AudioFrame]:
    """Filling a pause keeps the transcript's times in step with a player's."""
    total, step = round(seconds * like.sample_rate), 1 << 14
    for done in range(0, total, step):
        frame = av.AudioFrame(like.format, like.layout, min(step, total - done))
        frame.sample_rate = like.sample_rate
        for plane in frame.planes:
            plane.update((b"\x80" if like.format.name.startswith("u8") else b"\0") * plane.buffer_size)
        yield frame
