"""Shows how far a long pass has come, over a model's weights or over a caller's items."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta
from typing import TypeVar

from stoker.logs import FORMAT_VARIABLE
from stoker.options import format_size

log = logging.getLogger(__name__)

Piece = TypeVar("Piece", bound=Sized)

_QUIET_SECONDS = 2  # A shorter pass shows nothing.
_REDRAW_SECONDS, _LOG_SECONDS = 0.25, 10
_CLEAR_LINE = "\r\x1b[K"


def with_byte_progress(pieces: Iterable[Piece], action: str, total_bytes: int) -> Iterator[Piece]:
    """Yields the pieces. The progress is one line that is redrawn on a terminal, and is logged elsewhere."""
    draws = _draws()
    due = time.monotonic() + _QUIET_SECONDS
    done, drawn = 0, False
    try:
        for piece in pieces:
            yield piece
            done += len(piece)
            if (now := time.monotonic()) < due:
                continue
            due = now + (_REDRAW_SECONDS if draws else _LOG_SECONDS)
            line = f"{action}: {done / total_bytes:.0%} of {format_size(total_bytes)}"
            if draws:
                drawn = True
                print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
            else:
                log.info("%s", line)
    finally:
        if drawn:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


class ItemProgress:
    """A line with the count, the rate and, if the total is known, the time left. It is drawn only on a terminal."""

    def __init__(self, total: int | None, done_before: int = 0) -> None:
        self._total = total
        self._done_before = done_before  # An earlier run did these, so they do not count towards the rate.
        self.draws = _draws()
        self._started = time.monotonic()
        self._drawn = False

    def draw(self, done: int) -> None:
        if self.draws and time.monotonic() - self._started >= _QUIET_SECONDS:
            self._drawn = True
            print(_CLEAR_LINE + self.describe(done), end="", file=sys.stderr, flush=True)

    def describe(self, done: int) -> str:
        seconds, new = time.monotonic() - self._started, done - self._done_before
        line = f"{done:,} of {self._total:,} done" if self._total else f"{done:,} done"
        if new and seconds:
            line += f", {new / seconds:.1f}/s"
            if self._total and done < self._total:
                line += f", {timedelta(seconds=round((self._total - done) * seconds / new))} left"
        return line

    def clear(self) -> None:
        if self._drawn:
            self._drawn = False
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def _draws() -> bool:
    return bool(sys.stderr) and sys.stderr.isatty() and os.environ.get(FORMAT_VARIABLE) != "json"
