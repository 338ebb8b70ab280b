"""The table of verbs, and the reporting of a failure as one line on standard error."""

import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stoker.cli.commands import sessions
from stoker.cli.commands.batch import batch
from stoker.cli.commands.bench import bench
from stoker.cli.commands.chat import chat
from stoker.cli.commands.compare import compare
from stoker.cli.commands.doctor import doctor
from stoker.cli.commands.engine import engine
from stoker.cli.commands.generate import generate
from stoker.cli.commands.launch import launch
from stoker.cli.commands.models import list_models, pull, remove
from stoker.cli.commands.serve import serve
from stoker.cli.commands.transcribe import transcribe
from stoker.cli.ui.terminal import note
from stoker.errors import StokerError
from stoker.system import is_broken_pipe, prepare_standard_streams

_BROKEN_PIPE_STATUS = 141  # A shell reports this for a process that SIGPIPE has ended.


class _Verbs(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Exits quietly if a reader such as `head` closes the pipe. Typer would exit with status 1."""
        try:
            super().invoke(ctx)
            print(end="", flush=True)
        except OSError as error:
            if not is_broken_pipe(error):
                raise
            _discard_output()
            raise typer.Exit(_BROKEN_PIPE_STATUS) from None


def run() -> None:
    prepare_standard_streams()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="stoker", standalone_mode=False))
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        message = error.format_message()
        stop = "" if message.endswith((".", "?", ")")) else "."
        note(f"{message}{stop} See {context.command_path} --help" if context else message)
        sys.exit(error.exit_code)
    except (StokerError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            note(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
        else:
            note(str(error))
        _discard_output()  # on a full disk, the flush at exit would fail again
        sys.exit(1)


def _discard_output() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


app = typer.Typer(
    help="Fast, exact, local LLM inference.",
    cls=_Verbs,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(chat)
app.command()(generate)
app.command()(batch)
app.command()(transcribe)
app.command()(serve)
app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})(launch)
app.command()(pull)
app.command("list")(list_models)
app.command()(remove)
app.command()(doctor)
app.command()(bench)
app.command()(compare)
app.command()(engine)
app.add_typer(sessions.app, name="sessions")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"stoker {version('stoker')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
