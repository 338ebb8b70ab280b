"""The table of verbs. Each imports what it needs when it runs, which keeps `--help` and start-up quick."""

from typing import Annotated

import typer

from stoker.cli import sessions
from stoker.cli.bench import bench
from stoker.cli.engine import engine
from stoker.cli.generate import generate
from stoker.cli.serve import serve

app = typer.Typer(
    help="Fast, exact, local LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for verb in (serve, generate, engine, bench):
    app.command()(verb)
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
