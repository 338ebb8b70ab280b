"""The loop of `stoker chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from rich.console import Console

from stoker.cli.ui.markdown_stream import MarkdownStream
from stoker.cli.ui.piped import decode
from stoker.cli.ui.replies import show_reply
from stoker.cli.ui.terminal import harmless, note, text_of
from stoker.client.chats import Chats, messages_of
from stoker.errors import RequestError, StokerError

_PROMPT = ">>> "
_HELP = "Ctrl-C stops a reply, Alt-Enter adds a line, /new starts afresh, Ctrl-D leaves."
_RECALLED_MESSAGES = 6


class Dialogue:
    def __init__(self, chats: Chats, system: str | None, sampling: dict[str, Any]) -> None:
        self._chats, self._system, self._sampling = chats, system, sampling
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._id: str | None = None  # no session is stored before there is something to put in it

    def run(self, greeting: str, resumed: str | None) -> None:
        """Piped lines are messages too. Nobody is there to try again, so a failure then ends the chat."""
        typed, earlier = sys.stdin.isatty(), []
        if resumed is not None:
            self._session = self._chats.session(resumed)
            self._id, earlier = resumed, messages_of(self._session.export())
            greeting += f"\nResuming {resumed}, which has {len(earlier)} messages."
        self._say(f"{greeting}\n{_HELP}\n" if typed else f"{greeting}\n")
        self._recall(earlier[-_RECALLED_MESSAGES:])
        history = [text_of(message) for message in earlier if message["role"] == "user"]
        for line in _typed_lines(history) if typed else decode(sys.stdin.buffer.read()).split("\n"):
            if (line := line.rstrip()) in ("/quit", "/exit"):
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
                    if not typed:
                        raise
                    full = isinstance(error, RequestError) and error.code == "context_length_exceeded"
                    note(f"{error} (/new starts afresh)" if full and self._id else str(error))
        if self._id:
            self._say(f"To go on later, add: --resume {self._id}")

    def _recall(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            if message["role"] == "user":
                print(_PROMPT + harmless(text_of(message)), flush=True)
            elif message["role"] == "assistant":
                with closing(MarkdownStream(self._console)) as stream:
                    stream.write(text_of(message))

    def _say(self, text: str) -> None:
        self._console.print(harmless(text), style="dim", soft_wrap=True)

    def _ask(self, line: str) -> None:
        messages = [{"role": "user", "content": line}]
        if not self._id:
            self._session = self._chats.session(None)
            messages[:0] = [{"role": "system", "content": self._system}] if self._system else []
        try:
            reply = self._session.chat(messages, priority="interactive", **self._sampling)
            show_reply(self._console, reply, self._chats.context)
        except StokerError:
            if not self._id:
                with suppress(StokerError):
                    self._session.delete()
            raise
        self._id = self._session.id


def _typed_lines(history: list[str]) -> Iterator[str]:
    """The history stays in memory: a file of it would outlive the deletion of its session."""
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
