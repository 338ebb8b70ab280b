import io
from typing import NamedTuple

import pytest

from stoker.audio.subtitles import subtitles
from tests.extras import need


class Cue(NamedTuple):
    start: float
    end: float
    text: str


CUES = [Cue(0, 1.5, " Hello,\n\nworld."), Cue(1.5, 2, " "), Cue(59.9996, 3725.02, " Grüße"), Cue(3726, 3726, "42")]


def test_srt():
    assert "".join(subtitles(CUES, "srt")) == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello, world.\n\n"
        "2\n00:01:00,000 --> 01:02:05,020\nGrüße\n\n"
        "3\n01:02:06,000 --> 01:02:06,001\n42\n\n"
    )


def test_vtt():
    assert "".join(subtitles(CUES, "vtt")) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nHello, world.\n\n"
        "00:01:00.000 --> 01:02:05.020\nGrüße\n\n"
        "01:02:06.000 --> 01:02:06.001\n42\n\n"
    )


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize(
    "text", ["<i>a</i> <font size=9>b", "1 < 2 & 3 > 2, &amp;", "00:00:07,000 --> 00:00:08,000", "NOTE a", "7"]
)
def test_ffmpeg_reads_the_text_as_text(format, text):
    need("av", "audio")
    import av

    file = "".join(subtitles([Cue(1, 2.5, text), Cue(3, 4, "end")], format))
    with av.open(io.BytesIO(file.encode())) as container:
        packets = [packet for packet in container.demux() if packet.size]
        shown = [one.ass.decode().split(",", 8)[8] for packet in packets for one in packet.decode()]
        assert [(packet.pts, packet.duration) for packet in packets] == [(1000, 1500), (3000, 1000)]
    assert [one.replace("\u2060", "") for one in shown] == [text, "end"]


def test_a_style_code_in_srt_is_broken_up():
    (cue,) = subtitles([Cue(0, 1, r"{\an8}a\Nb")], "srt")
    assert cue.splitlines()[2] == "{\u2060\\\u2060an8}a\\\u2060Nb"
