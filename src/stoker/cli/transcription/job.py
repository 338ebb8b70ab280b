"""Transcribes the files, shows the progress and writes the results."""

import sys
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from stoker.api.openai.audio import verbose_transcript
from stoker.api.replies import json_line
from stoker.audio.subtitles import one_line, subtitles
from stoker.checks import replace_surrogates
from stoker.cli.transcription.destinations import STANDARD_STREAM, Format
from stoker.cli.ui.reply_status import can_show_progress, replace_line
from stoker.cli.ui.terminal import note, write_text
from stoker.errors import ModelError, RequestError, StokerError
from stoker.generation.frames import AudioProgress, Segment
from stoker.generation.output.completion import Completion
from stoker.library.model import Model

_FILES_AT_ONCE = 4  # This lets short files share batches.


def transcribe_files(
    model: Model, destinations: Mapping[str, Path | None], format: Format, settings: Mapping[str, Any]
) -> bool:
    """Reports a file that fails, and continues with the rest. Returns whether all succeeded."""
    jobs = (_Job(model, file, settings) for file in destinations)
    started: deque[_Job] = deque()
    succeeded = True
    try:
        for number, (file, destination) in enumerate(destinations.items(), 1):
            started.extend(islice(jobs, _FILES_AT_ONCE - len(started)))
            has_several = len(destinations) > 1
            label = f"{number}/{len(destinations)} {file}" if has_several else file
            try:
                with closing(started[0].pieces(format, label)) as pieces:
                    if destination:  # It is written at the end, so that a failure leaves no partial file.
                        _save("".join(pieces), destination)
                    else:
                        _print(pieces, f"==> {one_line(file)} <==\n" if has_several and format == "text" else "")
            except StokerError as error:
                note(f"{file}: {error}")
                succeeded = False
            started.popleft()
    finally:
        for job in started:
            job.cancel()
    return succeeded


class _Job:
    def __init__(self, model: Model, file: str, settings: Mapping[str, Any]) -> None:
        """A bad file is reported in its turn. A bad setting is raised at once, since it would fail every file."""
        self._file = file
        self._translates = settings["translate"]
        self._began = time.monotonic()
        self._outcome: Completion | RequestError
        try:
            self._outcome = model.transcribe(_source(file), **settings)
        except RequestError as error:
            if error.param in settings:
                raise
            if error.param == "model":
                raise ModelError(str(error)) from None
            self._outcome = error

    def cancel(self) -> None:
        if isinstance(self._outcome, Completion):
            self._outcome.cancel()

    def pieces(self, format: Format, label: str) -> Generator[str]:
        """Yields the output in whole lines, as it becomes known."""
        if isinstance(completion := self._outcome, RequestError):
            raise completion
        with closing(self._segments(completion, label)) as segments:
            if format == "json":
                deque(segments, maxlen=0)  # This shows the progress.
                transcript = verbose_transcript(completion.result(), translated=self._translates)
                yield json_line({"file": replace_surrogates(self._file)} | transcript).decode()
            elif format == "text":
                yield from (f"{line}\n" for segment in segments if (line := one_line(segment.text)))
            else:
                yield from subtitles(segments, format)
        reply = completion.result()
        for warning in reply.warnings:
            note(f"{self._file}: warning: {warning.message}")
        if not reply.text:
            note(f"{self._file}: no speech was found")

    def _segments(self, completion: Completion, label: str) -> Generator[Segment]:
        """The line of progress is erased before each segment, which may go to the same terminal."""
        draw = replace_line if can_show_progress() else lambda _text: None
        try:
            for frame in completion.frames():
                draw("")
                for delta in frame.choices:
                    yield from delta.segments
                if frame.audio and not frame.last:
                    draw(f"{one_line(label)}: {_describe(frame.audio, time.monotonic() - self._began)}")
        finally:
            draw("")


def _source(file: str) -> Any:
    if file != STANDARD_STREAM:
        return Path(file)
    if not sys.stdin or sys.stdin.isatty():
        raise RequestError("nothing is piped in", param="file")
    return sys.stdin.buffer


def _describe(progress: AudioProgress, seconds: float) -> str:
    processed, duration = progress.processed, progress.duration or 0
    if processed >= duration:  # The header's duration may be missing or wrong.
        return _clock(processed)
    left = f", {_clock((duration - processed) * seconds / processed)} left" if processed else ""
    return f"{_clock(processed)} of {_clock(duration)}{left}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def _print(pieces: Iterator[str], heading: str) -> None:
    for piece in pieces:
        write_text(replace_surrogates(heading) + piece)
        heading = ""


def _save(text: str, file: Path) -> None:
    try:
        file.write_bytes(text.encode())
    except OSError as error:
        raise StokerError(f"{file} cannot be written: {error.strerror}") from None
