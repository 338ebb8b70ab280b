"""Showing one reply of a chat, and its figures."""

import signal
import sys
import termios
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Protocol

from rich.console import Console

from stoker.cli.ui.markdown_stream import MarkdownStream
from stoker.generation.frames import Frame


class Running(Protocol):
    def frames(self) -> Iterable[Frame]: ...

    def cancel(self) -> None: ...


def show_reply(console: Console, reply: Running, context: int) -> None:
    """Ctrl-C ends the reply, which then finishes as any other does."""
    started = time.perf_counter()
    first: tuple[float, int] | None = None  # when the first tokens came, and how many
    with (
        _keys_held_back(reply.cancel),
        closing(MarkdownStream(console)) as answer,
        closing(MarkdownStream(console, "dim")) as reasoning,
    ):
        for frame in reply.frames():
            now = time.perf_counter()
            if not first and frame.usage.completion_tokens:
                first = now, frame.usage.completion_tokens
            for delta in frame.choices:
                for text, stream, other in ((delta.reasoning, reasoning, answer), (delta.text, answer, reasoning)):
                    if text:
                        other.close()
                        stream.write(text)

    usage, ending = frame.usage, frame.choices[-1].finish_reason if frame.choices else None
    used = usage.prompt_tokens + usage.completion_tokens
    figures = [f"{usage.completion_tokens} tokens"]
    if first and usage.completion_tokens > first[1]:
        figures.append(f"{(usage.completion_tokens - first[1]) / (now - first[0]):.1f} tokens/s")
    if first:
        figures += [f"first in {first[0] - started:.2f} s", f"{usage.cached_tokens}/{usage.prompt_tokens} cached"]
        figures.append(f"context {100 * used // context}%")
    if ending in ("aborted", "length"):
        figures.insert(0, "stopped" if ending == "aborted" else "cut")
    console.print(", ".join(figures), end="\n\n", style="dim")


@contextmanager
def _keys_held_back(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """An echoed key would move the cursor under the drawing. A second Ctrl-C raises as usual."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        on_interrupt()

    with ExitStack() as restore:
        restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        if sys.stdin.isatty():
            restore.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, termios.tcgetattr(sys.stdin))
            modes = termios.tcgetattr(sys.stdin)
            modes[3] &= ~termios.ECHO
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        yield
