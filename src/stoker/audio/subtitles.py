"""Writes timed text as SubRip (SRT) or WebVTT subtitles."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import Literal, Protocol

SubtitleFormat = Literal["srt", "vtt"]

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
# The places just inside a tag such as <i>, a style code such as {\an8} or \N, and the arrow between two times.
_INSIDE_SRT_MARKUP = re.compile(r"(?<=[<{\\])(?=\S)|(?<=--)(?=>)")
_WORD_JOINER = "\u2060"


class TimedText(Protocol):
    """Times are in seconds."""

    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...
    @property
    def text(self) -> str: ...


def subtitles(segments: Iterable[TimedText], format: SubtitleFormat) -> Iterator[str]:
    """Yields the file in pieces, with a cue for each segment that has text."""
    if format == "vtt":
        yield "WEBVTT\n\n"
    number = 0
    for segment in segments:
        if not (text := one_line(segment.text)):  # An empty line would end the cue.
            continue
        number += 1
        start = round(1000 * segment.start)
        end = max(round(1000 * segment.end), start + 1)  # WebVTT forbids a cue without a duration.
        if format == "vtt":
            yield f"{_time(start, '.')} --> {_time(end, '.')}\n{html.escape(text, quote=False)}\n\n"
        else:  # SRT has no escapes, so an invisible character breaks up what a player would take for markup.
            text = _INSIDE_SRT_MARKUP.sub(_WORD_JOINER, text)
            yield f"{number}\n{_time(start, ',')} --> {_time(end, ',')}\n{text}\n\n"


def one_line(text: str) -> str:
    """Turns each run of white space and control characters into one space."""
    return _BLANKS.sub(" ", text).strip()


def _time(milliseconds: int, decimal_mark: str) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{fraction:03}"
