"""The verbs. Each imports what it needs when it runs, which keeps `--help` and start-up quick."""

import logging
import os
import signal
import sys
from enum import StrEnum
from typing import Annotated

import typer
from msgspec.structs import asdict, replace

from stoker.cli import sessions
from stoker.cli.flags import TemplateFile, flag, with_engine_flags
from stoker.logs import FORMAT_VARIABLE, start_logging
from stoker.options import EngineLaunch, EngineOptions
from stoker.workloads import WORKLOADS

app = typer.Typer(
    help="Fast, exact, local LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(sessions.app, name="sessions")

_MODEL_HELP = "A Hugging Face id (org/name, or org/name:QUANT for GGUF), a folder or a .gguf file."
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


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


@app.command()
@with_engine_flags
def serve(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP)],
    *,
    host: Annotated[str, flag("host", "The address to listen on.", metavar="HOST")] = "127.0.0.1",
    port: Annotated[int, flag("port", "The port; 0 picks a free one.", min=0, max=65535, metavar="PORT")] = 8377,
    fim_model: Annotated[
        str | None, flag("fim_model", "The model that takes every fill-in-the-middle request.", metavar="MODEL")
    ] = None,
    fim_deadline_ms: Annotated[
        int, flag("fim_deadline_ms", "Answer FIM requests that wait longer with no text.", min=0, metavar="MS")
    ] = 0,
    api_key: Annotated[
        str | None, flag("api_key", "The key that clients must send, except to /health.", metavar="KEY")
    ] = None,
    allow_host: Annotated[
        list[str] | None, flag("allow_host", "A name that clients may call this server. Repeatable.", metavar="NAME")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, flag("allow_origin", "A web origin that may use this server. Repeatable.", metavar="ORIGIN")
    ] = None,
    log_format: Annotated[LogFormat, flag("log_format", "How log lines are written.")] = LogFormat.TEXT,
    chat_template: TemplateFile = None,
    options: EngineOptions,
) -> None:
    """Serve models over an OpenAI-compatible HTTP API."""
    from stoker.server import daemon

    if api_key is not None and not api_key.strip():  # such as a shell variable that was not set
        raise typer.BadParameter("it is empty", param_hint="--api-key")
    os.environ[FORMAT_VARIABLE] = log_format
    _prepare_process(logging.INFO, status_on_terminate=0)
    daemon.serve(
        models, host, port, options, chat_template, fim_model, fim_deadline_ms,
        api_key=api_key and api_key.strip(), allowed_hosts=allow_host or (), allowed_origins=allow_origin or (),
    )  # fmt: skip


@app.command()
@with_engine_flags
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The user's message.")],
    *,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=0, help="Most tokens to generate.")] = None,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole reply as JSON.")] = False,
    chat_template: TemplateFile = None,
    options: EngineOptions,
) -> None:
    """Answer one message and exit."""
    from stoker.generation.model import load

    _prepare_process(logging.WARNING, status_on_terminate=128 + signal.SIGTERM)
    with load(model, chat_template=chat_template, **asdict(options)) as loaded:
        messages = [{"role": "user", "content": prompt}]
        completion = loaded.chat(messages, max_tokens=max_tokens, temperature=temperature, seed=seed)
        for piece in [completion.result().to_json()] if as_json else completion.strings():
            sys.stdout.buffer.write(piece.encode())
            sys.stdout.buffer.flush()
        print()


@app.command()
@with_engine_flags
def engine(
    model: ModelName,
    *,
    connect: Annotated[str, typer.Option(metavar="ADDRESS", help="The frontend's ZeroMQ handshake address.")],
    options: EngineOptions,
) -> None:
    """Run the engine alone, behind another frontend that speaks the TokenSpeed wire."""
    from stoker.generation.engine_process import engine_environment
    from stoker.models.locate import locate, with_draft_model_located

    name, path = locate(model)
    options = with_draft_model_located(options)
    command = EngineLaunch(path=str(path), name=name, connect=connect, options=options).command()
    os.execve(command[0], command, engine_environment())


@app.command()
@with_engine_flags
def bench(
    model: ModelName,
    *,
    workload: Annotated[
        list[str] | None, typer.Option(metavar="|".join(WORKLOADS), help="May be repeated. Default: all.")
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, help="Runs to take the median of.")] = 3,
    options: EngineOptions,
) -> None:
    """Measure a model's speed on this machine."""
    from stoker.cli.bench import report
    from stoker.generation.model import load
    from stoker.models.locate import locate
    from stoker.models.reader import open_checkpoint

    if unknown := set(workload or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(WORKLOADS)}", param_hint="--workload")
    _prepare_process(logging.INFO, status_on_terminate=128 + signal.SIGTERM)
    # Replies to random tokens soon repeat themselves, which would flatter drafts.
    speculate = "off" if options.speculate == "auto" else options.speculate
    # An earlier run's pages would flatter the prefill.
    options = replace(options, speculate=speculate, disk_cache=options.disk_cache or 0)
    with load(model, **asdict(options)) as loaded:
        vocab_size = open_checkpoint(locate(model).path).vocab_size
        report(loaded, vocab_size, [WORKLOADS[name] for name in workload or WORKLOADS], repeats)


def _prepare_process(log_level: int, status_on_terminate: int) -> None:
    start_logging(log_level)
    # Unwinding ends the engines and removes their sockets.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(status_on_terminate))
