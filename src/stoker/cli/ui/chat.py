"""The loop of `stoker chat`, and the display of each reply."""

import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from rich.console import Console

from stoker.cli.ui.markdown_stream import MarkdownStream
from stoker.cli.ui.reply_status import can_show_progress, show_warnings, with_progress
from stoker.cli.ui.terminal import decode, note, sanitize, text_of
from stoker.client.chats import Chats, RemoteCompletion, messages_of
from stoker.client.server import Client, NoServerError
from stoker.errors import ModelError, RequestError, StokerError
from stoker.generation.output.completion import Completion
from stoker.models.hub.suggestions import use_transcribe
from stoker.system import EXIT_KEYS, echo_off

_PROMPT = ">>> "
_NEW_LINE = "Alt-Enter adds a line, " if find_spec("readline") else ""
_HELP = f"Ctrl-C stops a reply, {_NEW_LINE}/new starts a new chat, {EXIT_KEYS} exits."
_MAX_REPLAYED = 6


def served_chats(server: Client, model: str) -> Chats | None:
    try:
        served = server.find(model)
    except StokerError as error:
        if not isinstance(error, NoServerError):
            note(f"loading the model here: {error}")
        return None
    if served and "transcribe" in served.capabilities:
        raise ModelError(use_transcribe(model))
    if served and "generate" not in served.capabilities:
        raise ModelError(f"{served.id} cannot chat: it can only {served.capabilities[0]}")
    return Chats.remote(server, server.load(served)) if served else None


class ChatLoop:
    def __init__(self, chats: Chats, system: str | None, sampling: dict[str, Any]) -> None:
        self._chats = chats
        self._system = system
        self._sampling = sampling
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._id: str | None = None  # the session is created with the first message

    def run(self, greeting: str, resumed: str | None) -> None:
        """Piped lines are messages too. A failure then ends the chat, since nobody can retry."""
        interactive = sys.stdin.isatty()
        earlier = []
        if resumed is not None:
            self._session = self._chats.session(resumed)
            self._id = resumed
            earlier = messages_of(self._session.export())
            greeting += f"\nResuming {resumed}, which has {len(earlier)} messages."
        self._say(f"{greeting}\n{_HELP}\n" if interactive else f"{greeting}\n")
        self._replay(earlier[-_MAX_REPLAYED:])
        history = [text_of(message) for message in earlier if message["role"] == "user"]
        for line in _typed_lines(history) if interactive else decode(sys.stdin.buffer.read()).split("\n"):
            line = line.rstrip()
            if line in ("/quit", "/exit"):
                break
            if line == "/new":
                self._id = None
                self._say("This is a new chat.\n")
            elif re.fullmatch(r"/[a-z?]+", line):
                self._say(f"{_HELP}\n")
            elif line:
                try:
                    self._ask(line)
                except KeyboardInterrupt:
                    print()
                except StokerError as error:
                    if not interactive:
                        raise
                    full = isinstance(error, RequestError) and error.code == "context_length_exceeded"
                    note(f"{error} (/new starts a new chat)" if full and self._id else str(error))
        if self._id:
            self._say(f"To resume later, add: --resume {self._id}")

    def _replay(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            if message["role"] == "user":
                print(_PROMPT + sanitize(text_of(message)), flush=True)
            elif message["role"] == "assistant":
                with closing(MarkdownStream(self._console)) as stream:
                    stream.write(text_of(message))

    def _say(self, text: str) -> None:
        self._console.print(sanitize(text), style="dim", soft_wrap=True)

    def _ask(self, line: str) -> None:
        messages = [{"role": "user", "content": line}]
        if not self._id:
            self._session = self._chats.session(None)
            messages[:0] = [{"role": "system", "content": self._system}] if self._system else []
        try:
            progress = can_show_progress()
            reply = self._session.chat(messages, priority="interactive", return_progress=progress, **self._sampling)
            show_reply(self._console, reply, self._chats.context)
        except StokerError:
            if not self._id:
                with suppress(StokerError):
                    self._session.delete()
            raise
        self._id = self._session.id


def _typed_lines(history: list[str]) -> Iterator[str]:
    """Keeps the history in memory only, since a file would outlive a deleted session."""
    with suppress(ImportError):
        import readline

        for line in history:
            readline.add_history(line)
        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
            readline.parse_and_bind(r'"\e\C-m": "\C-v\C-j"')
    while True:
        try:
            yield input(_PROMPT)
        except KeyboardInterrupt:
            print()
        except UnicodeDecodeError:
            note("that line is not text in the terminal's encoding")
        except EOFError:
            print()
            return


def show_reply(console: Console, reply: Completion | RemoteCompletion, context: int) -> None:
    """Streams the reply and prints its warnings and statistics. Ctrl-C cancels it."""
    started = time.perf_counter()
    first: tuple[float, int] | None = None  # when the first tokens came, and how many
    with (
        _capture_keys(reply.cancel),
        closing(MarkdownStream(console)) as answer,
        closing(MarkdownStream(console, "dim")) as reasoning,
    ):
        for frame in with_progress(reply.frames()):
            now = time.perf_counter()
            if not first and frame.usage.completion_tokens:
                first = now, frame.usage.completion_tokens
            for delta in frame.choices:
                for text, stream, other in ((delta.reasoning, reasoning, answer), (delta.text, answer, reasoning)):
                    if text:
                        other.close()
                        stream.write(text)

    show_warnings(frame.warnings)
    usage = frame.usage
    finish_reason = frame.choices[-1].finish_reason if frame.choices else None
    used = usage.prompt_tokens + usage.completion_tokens
    stats = [f"{usage.completion_tokens} tokens"]
    if first and usage.completion_tokens > first[1]:
        stats.append(f"{(usage.completion_tokens - first[1]) / (now - first[0]):.1f} tokens/s")
    if first:
        stats += [f"first in {first[0] - started:.2f} s", f"{usage.cached_tokens}/{usage.prompt_tokens} cached"]
        stats.append(f"context {100 * used // context}%")
    if finish_reason in ("aborted", "length"):
        stats.insert(0, "stopped" if finish_reason == "aborted" else "cut")
    console.print(", ".join(stats), end="\n\n", style="dim")


@contextmanager
def _capture_keys(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """Turns echo off, since it would move the cursor, and handles the first Ctrl-C. A second one raises."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        on_interrupt()

    with ExitStack() as restore:
        restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        restore.enter_context(echo_off())
        yield
