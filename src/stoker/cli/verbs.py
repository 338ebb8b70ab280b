"""The table of verbs. Each imports what it needs when it runs, which keeps `--help` and start-up quick."""

from typing import Annotated

import typer

from stoker.cli.commands import sessions
from stoker.cli.commands.bench import bench
from stoker.cli.commands.chat import chat
from stoker.cli.commands.doctor import doctor
from stoker.cli.commands.engine import engine
from stoker.cli.commands.generate import generate
from stoker.cli.commands.launch import launch
from stoker.cli.commands.models import list_models, pull, remove
from stoker.cli.commands.serve import serve
from stoker.cli.failures import Verbs

app = typer.Typer(
    help="Fast, exact, local LLM inference.",
    cls=Verbs,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(chat)
app.command()(generate)
app.command()(serve)
app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})(launch)
app.command()(pull)
app.command("list")(list_models)
app.command()(remove)
app.command()(doctor)
app.command()(bench)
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
