"""`stoker serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from stoker.api.keep_alive import parse_keep_alive
from stoker.cli.commands import prepare_process
from stoker.cli.commands.flags import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    MODEL_HELP,
    TemplateFile,
    flag,
    usage_errors,
    with_fleet_flags,
)
from stoker.logs import FORMAT_VARIABLE
from stoker.options import EngineOptions, parse_size


@with_fleet_flags
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Default: the models on disk.")
    ] = None,
    *,
    host: Annotated[str, flag("host", "The address to listen on.", metavar="HOST")] = DEFAULT_HOST,
    port: Annotated[
        int, flag("port", "The port; 0 picks a free one.", min=0, max=65535, metavar="PORT")
    ] = DEFAULT_PORT,
    config: Annotated[Path | None, flag("config", "A TOML file with settings for each model.", metavar="FILE")] = None,
    keep_alive: Annotated[
        str | None,
        flag("keep_alive", "Idle time before unloading. Default: 5m; never for a single model.", metavar="TIME"),
    ] = None,
    memory: Annotated[
        str | None, flag("memory", "Memory for all models together. Default: what is free.", metavar="SIZE")
    ] = None,
    fim_model: Annotated[
        str | None, flag("fim_model", "The model that takes every fill-in-the-middle request.", metavar="MODEL")
    ] = None,
    fim_deadline_ms: Annotated[
        int, flag("fim_deadline_ms", "Reply with no text to a FIM request queued this long.", min=0, metavar="MS")
    ] = 0,
    api_key: Annotated[str | None, flag("api_key", "The key that clients must send to the API.", metavar="KEY")] = None,
    allow_host: Annotated[
        list[str] | None, flag("allow_host", "A host name that clients may connect to. Repeatable.", metavar="NAME")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, flag("allow_origin", "A web origin that may use this server. Repeatable.", metavar="ORIGIN")
    ] = None,
    allow_image_folder: Annotated[
        list[Path] | None,
        flag(
            "allow_image_folder",
            "A folder that file: image URLs may point into. Repeatable.",
            metavar="FOLDER",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    allow_image_host: Annotated[
        list[str] | None,
        flag("allow_image_host", "A host to fetch clients' image URLs from. Repeatable.", metavar="HOST"),
    ] = None,
    log_format: Annotated[Literal["text", "json"], flag("log_format", "The format of log lines.")] = "text",
    chat_template: TemplateFile = None,
    options: EngineOptions,
) -> None:
    """Serve models over an OpenAI-compatible HTTP API."""
    from stoker.images.allowlist import MediaAllowlist
    from stoker.server import daemon
    from stoker.server.models.specs import ServeArgs

    if api_key is not None and not api_key.strip():  # such as a shell variable that was not set
        raise typer.BadParameter("it is empty", param_hint="--api-key")
    with usage_errors():
        idle_seconds = parse_keep_alive(keep_alive)
        memory_bytes = parse_size(memory, "memory") if memory else None
    if memory_bytes == 0:
        raise typer.BadParameter("it must be more than 0", param_hint="--memory")
    try:
        allowlist = MediaAllowlist.of(allow_image_folder or (), allow_image_host or ())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--allow-image-host") from None
    os.environ[FORMAT_VARIABLE] = log_format
    prepare_process(logging.INFO, status_on_terminate=0)
    daemon.serve(
        ServeArgs(models or (), options, chat_template, fim_model, config, idle_seconds), host, port,
        memory=memory_bytes, fim_deadline_ms=fim_deadline_ms, allowlist=allowlist,
        api_key=api_key and api_key.strip(), allowed_hosts=allow_host or (), allowed_origins=allow_origin or (),
    )  # fmt: skip
