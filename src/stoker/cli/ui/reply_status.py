"""What the verbs say about a reply on stderr: its progress, and its warnings."""

import os
import sys
from collections.abc import Iterable, Iterator

from stoker.cli.ui.terminal import note
from stoker.generation.frames import Frame
from stoker.request_warnings import RequestWarning

_QUIET_MS = 500  # For a shorter prefill, the line would only flicker.


def can_show_progress() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def with_progress(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Passes the frames on. Their progress is shown on one line, which is erased before the reply's text begins."""
    shown = False
    try:
        for frame in frames:
            progress = frame.prompt_progress
            if progress and progress.processed < progress.total and progress.time_ms >= _QUIET_MS:
                shown = True
                replace_line(f"Prefill: {progress.processed}/{progress.total} tokens, {progress.time_ms // 1000} s")
            elif shown and (progress or frame.usage.completion_tokens):
                shown = False
                replace_line("")
            yield frame
    finally:
        if shown:
            replace_line("")


def replace_line(text: str) -> None:
    """Wrapping is off meanwhile, because a carriage return cannot undo it."""
    print(f"\r\x1b[K\x1b[?7l{text}\x1b[?7h", end="", file=sys.stderr, flush=True)


def show_warnings(warnings: Iterable[RequestWarning]) -> None:
    for warning in warnings:
        note(f"warning: {warning.message}")
