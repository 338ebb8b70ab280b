import io
import socket
import struct
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import psutil
import pytest

from stoker.audio import limits
from stoker.audio.decoding import AudioFile
from stoker.errors import RequestError
from stoker.request_warnings import collect_warnings
from tests.extras import need
from tests.speech import FORMATS, RATE, encoded

need("av", "audio")
import av  # noqa: E402

SECONDS = 6
TIMES = np.arange(SECONDS * RATE) / RATE
# A rising tone never repeats, so samples that are lost or moved change it.
SWEEP = (np.round(8000 * np.sin(2 * np.pi * (200 + 100 * TIMES) * TIMES)) / 32768).astype(np.float32)
PCM = (SWEEP * 32768).astype("<i2").tobytes()
FORMAT_NAMES = "is not WAV, MP3"


def decoded(source):
    with AudioFile(source) as file:
        chunks = list(file)
    assert all(chunk.dtype == np.float32 and chunk.ndim == 1 and len(chunk) for chunk in chunks)
    return np.concatenate(chunks)


def refusal(source):
    with pytest.raises(RequestError) as caught:
        decoded(source)
    assert caught.value.param == "file"
    return str(caught.value)


def decoded_with_warning(source, message):
    with collect_warnings() as warnings:
        samples = decoded(source)
    assert [(one.code, message in one.message) for one in warnings] == [("unreliable_transcript", True)]
    return samples


def assert_is_sweep(samples, delay=0):
    """A lossy codec may add up to `delay` samples at the start, and a frame at the end."""
    assert -16 <= len(samples) - len(SWEEP) <= delay + 1200
    middle = SWEEP[RATE : 5 * RATE]
    shift = int(np.correlate(samples[RATE - 16 : 2 * RATE + delay + 16], SWEEP[RATE : 2 * RATE]).argmax()) - 16
    assert np.std(samples[RATE + shift : 5 * RATE + shift] - middle) < 0.15 * middle.std()


def wav(data=PCM, rate=RATE, channels=1, tag=1, bits=16, riff_size=None, data_size=None, chunks=b"", magic=b"RIFF"):
    align = channels * bits // 8
    body = b"WAVE" + chunks + struct.pack("<4sIHHIIHH", b"fmt ", 16, tag, channels, rate, 0, align % 65536, bits)
    body += struct.pack("<4sI", b"data", len(data) if data_size is None else data_size) + data
    return struct.pack("<4sI", magic, len(body) if riff_size is None else riff_size) + body


def id3(*frames):
    body = b"".join(struct.pack(">4sIH", name, len(data), 0) + data for name, data in frames) + bytes(500)
    return b"ID3\3\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body


def video(format, sound=None, retime=lambda seconds: seconds):
    """Returns a video that is longer than its sound, which is the track of the file `sound`."""
    file = io.BytesIO()
    with av.open(file, "w", format) as output, av.open(io.BytesIO(sound or wav())) as source:
        pictures = output.add_stream("mpeg4", 2, width=32, height=32)
        track = sound and output.add_stream_from_template(source.streams.audio[0])
        for _ in range(2 * (SECONDS + 4)):
            output.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        output.mux(pictures.encode(None))
        for packet in source.demux() if sound else ():
            if packet.size:
                packet.pts = packet.dts = round(retime(packet.pts * packet.time_base) / packet.time_base)
                packet.stream = track
                output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_lossless_16_khz_mono_gives_exactly_its_samples(format):
    assert np.array_equal(decoded(encoded(SWEEP, format)), SWEEP)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_at_48_khz_in_stereo(format):
    data = encoded([SWEEP * 1.5, SWEEP * 0.5], format, 48_000)
    assert_is_sweep(decoded(data), delay=400 if format == "fragmented.mp4" else 0)
    with AudioFile(data) as file:
        assert file.duration == (None if format == "live.webm" else pytest.approx(SECONDS, abs=0.1))


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        *[("wav", f"pcm_{name}", 8000) for name in ("u8", "s24le", "s32le", "f32le", "f64le", "alaw", "mulaw")],
        ("wav", "adpcm_ms", 22_050),
        ("wav", "adpcm_ima_wav", 32_000),
        ("flac", "flac", 192_000),
        ("m4a", "alac", 44_100),
        ("mp3", "libmp3lame", 8000),
        ("ogg", "flac", 44_100),
    ],
)
def test_other_codecs_and_rates(format, codec, rate):
    assert_is_sweep(decoded(encoded(SWEEP, format, rate, codec=codec)))


@pytest.mark.parametrize("channels", [2, 3, 8, 11, 64])
def test_channels_are_averaged(channels):
    values = np.random.default_rng(0).integers(-32768, 32768, (3000, channels)).astype("<i2")
    assert np.allclose(decoded(wav(values.tobytes(), channels=channels)), values.mean(1) / 32768, atol=1e-6)


def test_eight_planar_channels():
    assert_is_sweep(decoded(encoded([SWEEP] * 8, "m4a", codec="alac", layout="7.1(wide)")))


def test_an_m4a_with_its_index_first(tmp_path):
    data = encoded(SWEEP, "m4a", file=tmp_path / "a.m4a", movflags="faststart")
    assert data.index(b"moov") < data.index(b"mdat")
    assert_is_sweep(decoded(data))
    with av.open(io.BytesIO(data)) as container:
        between_packets = list(container.demux())[60].pos
    assert "cut off" in refusal(data[:between_packets])


@pytest.mark.parametrize(("format", "sound"), [("mp4", "m4a"), ("matroska", "webm")])
def test_a_video(format, sound):
    assert_is_sweep(decoded(video(format, encoded(SWEEP, sound))), delay=1100)
    assert "no sound track" in refusal(video(format))


@pytest.mark.parametrize("format", ["matroska", "mp4"])
def test_a_late_start_and_a_pause_become_silence(format):
    samples = decoded(video(format, encoded(SWEEP, "flac"), lambda time: time + (1 if time < Fraction(3) else 3)))
    assert len(samples) == pytest.approx((SECONDS + 3) * RATE, abs=50)
    assert not samples[: RATE - 50].any()
    assert not samples[5 * RATE : 6 * RATE].any()
    assert np.array_equal(samples[-2 * RATE :], SWEEP[-2 * RATE :])


def test_each_kind_of_source(tmp_path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    data = encoded(SWEEP, "m4a", codec="alac")
    path = tmp_path / ("é 1.mp3" if sys.platform == "win32" else "concat:é 12:30.mp3")
    path.write_bytes(data)
    with path.open("rb") as file:
        file.read(10)
        for source in (path, str(path), data, bytearray(data), memoryview(b"ab" + data)[2:], file, Pipe(data)):
            assert np.array_equal(decoded(source), SWEEP)
        assert not file.closed
    assert "cannot be opened" in refusal(tmp_path / "missing.wav")
    assert "cannot be opened" in refusal(tmp_path)
    assert "binary mode" in refusal(io.StringIO("a"))


def test_a_long_file_is_neither_copied_nor_held():
    data = wav(PCM * 100)
    decoded(wav())
    tracemalloc.start()
    try:
        assert sum(map(len, AudioFile(data))) == 100 * len(SWEEP)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 8
    finally:
        tracemalloc.stop()


def test_closing_ends_the_chunks():
    file = AudioFile(wav(PCM * 3))
    next(file)
    file.close()
    assert list(file) == []


def test_a_file_that_its_owner_has_closed():
    file = AudioFile(source := io.BytesIO(wav(PCM * 9)))
    source.close()
    with pytest.raises(RequestError, match="was closed before"):
        list(file)
    assert "is closed" in refusal(source)


def test_resampling_starts_no_threads():
    """They would last until a garbage collection."""
    before = {thread.id for thread in psutil.Process().threads()}
    with AudioFile(wav(PCM * 4, rate=48_000)):
        assert {thread.id for thread in psutil.Process().threads()} <= before


DS64 = struct.pack("<4sIQQQI", b"ds64", 28, len(PCM) + 72, len(PCM), len(SWEEP), 0)
LATIN_1 = b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0"
SAVED_WAVS = {
    "streamed by ffmpeg": wav(riff_size=2**32 - 1, data_size=2**32 - 1),
    "streamed by sox": wav(riff_size=0x7FFFF024, data_size=0x7FFFF000),
    "streamed by arecord": wav(riff_size=0x80000024, data_size=0x80000000),
    "never finished": wav(riff_size=36, data_size=0),
    "sizes of zero": wav(riff_size=0, data_size=0),
    "counts its header": wav(riff_size=len(PCM) + 44),
    "RF64": wav(magic=b"RF64", riff_size=2**32 - 1, data_size=2**32 - 1, chunks=DS64),
    "Latin-1 tags": wav(chunks=LATIN_1),
    "ID3 after": wav() + id3((b"TIT2", b"\0" + b"a" * 9000)),
    "padded": wav() + bytes(9000),
}


@pytest.mark.parametrize("name", SAVED_WAVS)
def test_a_wav_as_programs_save_it(name):
    assert np.array_equal(decoded(SAVED_WAVS[name]), SWEEP)


def test_a_streamed_wav_is_not_held_to_its_placeholder_length():
    data = wav(bytes([128]) * 8000, rate=8000, bits=8, riff_size=0x7FFFF024, data_size=0x7FFFF000)
    assert len(decoded(data)) == RATE


@pytest.mark.parametrize("format", ["mp3", "flac"])
def test_tags_and_cover_art(format):
    cover = b"\0image/jpeg\0\3\0\xff\xd8\xff" + np.random.default_rng(0).bytes(200_000)
    data = encoded(SWEEP, format, **({"id3v2_version": "0"} if format == "mp3" else {}))
    tagged = id3((b"TIT2", b"\3\xe9t\xe9"), (b"APIC", cover)) + data + b"TAG" + b"\xe9" * 125
    assert np.array_equal(decoded(tagged), decoded(data))


def test_joined_mp3_files_whose_rate_and_channels_change():
    samples = decoded(encoded(SWEEP, "mp3", 48_000) + encoded([SWEEP, SWEEP], "mp3", 24_000))
    assert_is_sweep(samples[: len(SWEEP)])
    assert_is_sweep(samples[len(SWEEP) :], delay=2000)


@pytest.mark.parametrize("xing", ["0", "1"])
def test_what_may_follow_an_mp3s_last_frame(xing):
    data, cover = encoded(SWEEP, "mp3", 44_100, write_xing=xing), np.random.default_rng(0).bytes(100_000)
    ape, samples = b"APETAGEX" + struct.pack("<IIII8x", 2000, len(cover) + 32, 1, 0), decoded(data)
    for trailer in (b"\r\n", bytes(3000), b"LYRICSBEGIN000011LYRICS200", ape + cover + ape):
        # After a large trailer, FFmpeg keeps the encoder's padding, which the resampler mixes into the last samples.
        assert np.array_equal(decoded(data + trailer)[: len(samples) - 32], samples[:-32])
    joined = decoded(data + b"TAG".ljust(128) + id3((b"APIC", cover)) + data)
    assert len(joined) == pytest.approx(2 * len(samples), abs=RATE / 10)


def test_an_mp3_goes_on_after_bytes_that_are_not_sound():
    data = encoded(SWEEP, "mp3", 44_100, write_xing="0", id3v2_version="0")
    # The mark at the start of UTF-16 text looks like the start of a frame.
    for joined in (data + id3((b"TIT2", b"\1" + "été".encode("utf-16"))) + data, data[:-50] + data[50:]):
        assert len(decoded_with_warning(joined, "tag or damage at 6.")) == pytest.approx(2 * len(SWEEP), rel=0.02)


def test_a_flac_that_was_trimmed_without_changing_its_header():
    data = encoded(SWEEP, "flac")
    with av.open(io.BytesIO(data)) as container:
        packet = next(packet for packet in container.demux() if packet.pts >= 3 * RATE)
    assert np.array_equal(decoded_with_warning(data[: packet.pos], "of the 6.0 s"), SWEEP[: packet.pts])


def test_a_chained_ogg():
    noise = np.random.default_rng(0).normal(0, 0.1, 20 * RATE)
    parts = [encoded(noise, "ogg", serial_offset=serial) for serial in "12"]
    assert len(decoded(b"".join(parts))) == pytest.approx(2 * len(noise), rel=0.01)
    first = encoded(SWEEP, "opus")
    assert_is_sweep(decoded(first + encoded(SWEEP, "opus", 48_000))[len(SWEEP) :])
    assert "changes at 6.0 s" in refusal(first + encoded([SWEEP, SWEEP], "opus"))


def test_an_mp3_without_a_length_is_not_held_to_an_estimate(monkeypatch):
    options = {"write_xing": "0", "id3v2_version": "0"}
    data = encoded(SWEEP, "mp3", 8000, **options) + encoded([SWEEP, SWEEP], "mp3", 48_000, **options)
    monkeypatch.setattr(limits, "MAX_SECONDS", 15)
    with AudioFile(data) as file:
        assert file.duration > 15
    assert len(decoded(data)) == pytest.approx(2 * len(SWEEP), rel=0.03)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "live.webm"])
def test_a_cut_off_file(format):
    data = encoded(SWEEP, format)
    for size in (30, len(data) // 2 + 1, len(data) * 4 // 5 + 1):
        assert "cut off" in refusal(data[:size])


def test_a_live_recording_may_stop_within_a_packet():
    data = encoded(SWEEP, "live.webm")
    assert len(decoded(data[:-20])) == pytest.approx(len(SWEEP), abs=400)
    assert "damaged after" in refusal(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "wav"])
def test_a_hole_in_the_middle(format):
    data = encoded(SWEEP + np.random.default_rng(0).normal(0, 0.05, len(SWEEP)), format)
    start, size = len(data) * 2 // 5, len(data) // 10
    for filler in (bytes(size), np.random.default_rng(0).bytes(size)):
        assert "damaged" in refusal(data[:start] + filler + data[start + size :])


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "wav"])
def test_an_unfinished_download_whose_rest_is_zeros(format):
    data = encoded(SWEEP + np.random.default_rng(0).normal(0, 0.05, len(SWEEP)), format)
    assert "damaged" in refusal(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_a_fragmented_mp4_that_has_lost_a_fragments_header():
    data = encoded(SWEEP, "fragmented.mp4")
    at = data.index(b"moof", len(data) // 2) - 4
    assert "damaged after" in refusal(data[:at] + bytes(8) + data[at + 8 :])


def test_a_flipped_bit_in_a_flac():
    data = bytearray(encoded(SWEEP, "flac"))
    data[-5000] ^= 1
    assert "damaged" in refusal(data)


REFUSED = {
    "empty": (b"", "is empty"),
    "text": (b"Hello there.\n" * 50, FORMAT_NAMES),
    "no samples": (wav(b""), "no samples"),
    "longer than stated": (wav(riff_size=8036, data_size=8000), "states that it ends after 8,044"),
    "NaN": (wav(np.float32([0, np.nan] * 500).tobytes(), tag=3, bits=32), "NaN"),
    "huge floats": (wav(np.float64([0, 1e300] * 500).tobytes(), tag=3, bits=64), "out of range"),
    "low rate": (wav(PCM[:2000], rate=1), "sample rate of 1 Hz"),
    "high rate": (wav(rate=2**31 - 1), "sample rate of 2,147,483,647 Hz"),
    "many channels": (wav(channels=500), "500 channels"),
    "most channels": (wav(channels=65_535), "channels|damaged"),
    "another codec": (wav(tag=0x31), r"unsupported codec \(gsm_ms\)"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused_at_once(name):
    data, message = REFUSED[name]
    with pytest.raises(RequestError, match=message):
        AudioFile(data)


def test_a_header_that_states_nine_hours_is_refused_at_once():
    data = bytearray(encoded(SWEEP, "flac"))
    data[22:26] = struct.pack(">I", 9 * 3600 * RATE)
    with pytest.raises(RequestError, match="limit of 8 hours"):
        AudioFile(data)


def test_an_mp4_index_that_states_more_samples_than_the_file_can_hold():
    data = bytearray(encoded(SWEEP, "m4a"))
    struct.pack_into(">II", data, data.rindex(b"stsz") + 8, 1, 50_000_000)
    assert "its index states 50,000,000" in refusal(data)


def test_pcm_in_an_mp4():
    assert np.array_equal(decoded(video("mov", wav())), SWEEP)


def test_a_file_without_a_duration_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", SECONDS - 0.5)
    assert "longer than the limit" in refusal(encoded(SWEEP, "live.webm"))


def test_a_rate_that_keeps_changing():
    parts = [encoded(SWEEP[:500], "mp3", rate, write_xing="0", id3v2_version="0") for rate in (32_000, 48_000)]
    assert "more than 100 times" in refusal(b"".join(parts) * 60)


def with_data_reference(target):
    """Returns an M4A whose samples are said to be in another file, and that file's contents."""
    whole = encoded(SWEEP, "m4a")
    path = target.encode() + b"\0" * (2 - len(target.encode()) % 2)
    alias = (
        bytes(130) + struct.pack(">HH", 1, 1) + bytes(16) + struct.pack(">HH", 2, len(path)) + path + b"\xff\xff\0\0"
    )
    entry = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    index = bytearray(whole[whole.rindex(b"moov") - 4 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = index.index(box) - 4
        struct.pack_into(">I", index, at, struct.unpack_from(">I", index, at)[0] + len(alias))
    at = index.index(b"url ") - 4
    return whole[: int.from_bytes(whole[:4])] + index[:at] + entry + index[at + 12 :], whole


def test_a_file_cannot_lead_to_another_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(encoded(SWEEP, "mp3"))
    reference, target = with_data_reference("/folder/private.m4a")
    (tmp_path / "private.m4a").write_bytes(target)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/private.mp3"
        files = {"a.m4a": reference, "b.m4a": with_data_reference(url)[0]}
        for name, place in {"a": "private.mp3", "b": url}.items():
            files[f"{name}.m3u8"] = f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{place}\n#EXT-X-ENDLIST\n".encode()
            files[f"{name}.ffconcat"] = f"ffconcat version 1.0\nfile {place}\n".encode()
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
            assert refusal(tmp_path / name) == refusal(data)
        assert "cannot be opened" in refusal(url)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    # FFmpeg does follow these files when it is allowed to.
    for name in ("a.m4a", "a.m3u8", "a.ffconcat"):
        with av.open(str(tmp_path / name), container_options={"enable_drefs": "1"}) as container:
            assert next(container.decode(audio=0)).samples


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "the audio extra is not installed; to add it, run:" in refusal(wav())
