"""Reads a sound track with FFmpeg. That skips most damage without an error, so this looks for missing sound."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, cast

import av
from av.container import InputContainer

from stoker.audio import limits
from stoker.audio.headers import MAX_TRAILER_BYTES, check_sizes, read_at
from stoker.audio.limits import refusal
from stoker.request_warnings import warn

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
        self._size = size = file.seek(0, os.SEEK_END)
        if not size:
            raise refusal("is empty")
        check_sizes(file, size)
        self._container = container = _open(_Reader(file, size))
        try:
            self._stream = stream = _choose_stream(container)
            self.duration = self._stated = _duration(stream)
            self._format = container.format.name.partition(",")[0]  # "mov" includes MP4, and "matroska" WebM.
            if self._format == "mp3":
                # FFmpeg estimates a duration from the size where no header states one, and can be far off.
                # If it is told that the file has one byte, it gives only a header's duration.
                with _open(_Reader(file, 1)) as sizeless:
                    self._stated = _duration(sizeless.streams.audio[0])
            self._start = (container.start_time or 0) / av.time_base
            limits.check_duration((self._stated or 0) - self._start)  # Some durations include the start time.
            if self._format == "ogg":  # It states no duration, and FFmpeg's is wrong for joined files.
                self._stated = None
        except BaseException:
            container.close()
            raise

    def close(self) -> None:
        self._container.close()

    def frames(self) -> Iterator[av.AudioFrame]:
        decoder = self._stream.codec_context
        decoder.options = {"err_detect": "crccheck+explode"} if decoder.name == "flac" else {}
        decoder.thread_count = 1
        seconds, skipped = 0.0, False
        try:
            for time, packet in self._packets():
                if (frames := self._decode(packet)) is None:
                    skipped = True
                    continue
                if skipped:
                    message = f"The audio file has a tag or damage at {seconds:.1f} s, so words may be missing there"
                    warn("unreliable_transcript", "file", message)
                    skipped = False
                if frames and time - seconds > _CLOCK_TOLERANCE and self._format != "mp3":  # MP3 has no timestamps.
                    limits.check_duration(time)
                    yield from _silence(time - seconds, frames[0])
                    seconds = time
                for frame in frames:
                    seconds += frame.samples / max(frame.sample_rate, 1)
                    yield frame
            yield from decoder.decode(None)
        except av.error.PatchWelcomeError:
            raise refusal(f"changes at {seconds:.1f} s to an encoding that cannot be decoded; convert it") from None
        except av.FFmpegError:
            raise refusal(f"is damaged or cut off at {seconds:.1f} s") from None

    def _decode(self, packet: "av.Packet[av.AudioStream]") -> list[av.AudioFrame] | None:
        """Returns None for a part of an MP3 file that is not a frame. Joined files and recorded streams have those."""
        decoder = self._stream.codec_context
        if self._format != "mp3":
            return decoder.decode(packet)
        with suppress(av.InvalidDataError):
            return decoder.decode(packet) if bytes(packet).startswith(b"\xff") else None  # a frame's first byte
        return None

    def _packets(self) -> Iterator[tuple[float, "av.Packet[av.AudioStream]"]]:
        """Yields the track's packets, each with its time in seconds from the start of the file."""
        container, track = self._container, self._stream
        units = [float(stream.time_base or 0) for stream in container.streams]
        start = clock = self._start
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
            # A pause skips only time, while damage skips bytes too. In an MP4, an edit may skip both.
            if skipped and begin - clock > _CLOCK_TOLERANCE and clock > start and self._format != "mov":
                raise refusal(f"is damaged between {clock - start:.1f} s and {begin - start:.1f} s")
            # Ogg has one timestamp for each page, so the missing time shows only after the next page.
            clock, skipped = end, skipped and self._format == "ogg"
            yield begin - start, cast("av.Packet[av.AudioStream]", packet)
        reached = (ends[track.index] if track.duration else max(ends)) - min(start, 0)
        self._check_end(reached)
        # A live recording states no duration, and may stop within a packet.
        unread = self._size - (offset or self._size)
        if not self._stated and self._format == "matroska" and unread > 2 * largest + MAX_TRAILER_BYTES:
            raise refusal(f"is damaged after {reached:.1f} s")

    def _check_end(self, reached: float) -> None:
        tolerance = _CLOCK_TOLERANCE if self._stream.duration else _DURATION_TOLERANCE
        if not self._stated or reached >= self._stated - tolerance:
            return
        shortfall = f"has {reached:.1f} s of the {self._stated:.1f} s that it states"
        if self._format != "flac":
            raise refusal(f"is damaged or cut off: it {shortfall}")
        # Programs that trim or pipe a FLAC file leave a wrong duration. A cut within a frame fails its checksum.
        warn("unreliable_transcript", "file", f"The audio file {shortfall}, so its end may be missing")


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
        raise refusal("is not WAV, MP3, M4A, MP4, FLAC, Ogg or WebM, or is damaged or cut off") from None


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
