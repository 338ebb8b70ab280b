"""How a verb ends when something is wrong: one line on standard error, and a status other than 0."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from stoker.cli.ui.terminal import note
from stoker.errors import StokerError


class Verbs(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A reader that has had enough, such as `head`, is no failure. Typer would make it status 1."""
        try:
            super().invoke(ctx)
            print(end="", flush=True)
        except BrokenPipeError:
            _discard_output()
            raise typer.Exit(128 + signal.SIGPIPE) from None


@contextmanager
def one_line_failures() -> Iterator[None]:
    try:
        yield
    except typer.TyperException as error:
        context, message = getattr(error, "ctx", None), error.format_message()
        stop = "" if message.endswith((".", "?", ")")) else "."
        note(f"{message}{stop} See {context.command_path} --help" if context else message)
        sys.exit(error.exit_code)
    except (StokerError, OSError) as error:
        note(_explain(error))
        _discard_output()  # on a full disk, flushing it would fail once more
        sys.exit(1)


def for_each(names: Iterable[str], action: Callable[[str], object]) -> None:
    """Like `rm`: one that fails is reported, and the others are still done."""
    failed = False
    for name in dict.fromkeys(names):
        try:
            action(name)
        except StokerError as error:
            note(str(error))
            failed = True
    if failed:
        raise typer.Exit(1)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _discard_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
