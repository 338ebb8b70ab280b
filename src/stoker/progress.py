"""Shows how far a long pass over a model's weights has come."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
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
    draws = bool(sys.stderr) and sys.stderr.isatty() and os.environ.get(FORMAT_VARIABLE) != "json"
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
