"""`stoker serve`."""

import logging
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stoker.api.keep_alive import parse_keep_alive
from stoker.cli.flags import MODEL_HELP, TemplateFile, flag, with_fleet_flags
from stoker.cli.process import prepare_process
from stoker.cli.shared_flags import DEFAULT_HOST, DEFAULT_PORT
from stoker.errors import RequestError
from stoker.logs import FORMAT_VARIABLE
from stoker.options import EngineOptions, parse_size


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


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
        flag("keep_alive", "Unload a model after so long idle. Default: 5m; never for a lone one.", metavar="TIME"),
    ] = None,
    memory: Annotated[
        str | None, flag("memory", "Memory for all models together. Default: what is free.", metavar="SIZE")
    ] = None,
    fim_model: Annotated[
        str | None, flag("fim_model", "The model that takes every fill-in-the-middle request.", metavar="MODEL")
    ] = None,
    fim_deadline_ms: Annotated[
        int, flag("fim_deadline_ms", "Answer FIM requests that wait longer with no text.", min=0, metavar="MS")
    ] = 0,
    api_key: Annotated[str | None, flag("api_key", "The key that clients must send to the API.", metavar="KEY")] = None,
    allow_host: Annotated[
        list[str] | None, flag("allow_host", "A name that clients may call this server. Repeatable.", metavar="NAME")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, flag("allow_origin", "A web origin that may use this server. Repeatable.", metavar="ORIGIN")
    ] = None,
    allow_image_folder: Annotated[
        list[Path] | None,
        flag(
            "allow_image_folder",
            "A folder whose images clients may name by file: URLs. Repeatable.",
            metavar="FOLDER",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    allow_image_host: Annotated[
        list[str] | None,
        flag("allow_image_host", "A host to fetch clients' image URLs from. Repeatable.", metavar="HOST"),
    ] = None,
    log_format: Annotated[LogFormat, flag("log_format", "How log lines are written.")] = LogFormat.TEXT,
    chat_template: TemplateFile = None,
    options: EngineOptions,
) -> None:
    """Serve models over an OpenAI-compatible HTTP API."""
    from stoker.images.allowlist import MediaAllowlist
    from stoker.server import daemon
    from stoker.server.models.specs import Choice

    if api_key is not None and not api_key.strip():  # such as a shell variable that was not set
        raise typer.BadParameter("it is empty", param_hint="--api-key")
    try:
        idle_seconds, memory_bytes = parse_keep_alive(keep_alive), parse_size(memory, "memory") if memory else None
    except RequestError as error:
        raise typer.BadParameter(str(error), param_hint=f"--{error.param}".replace("_", "-")) from None
    if memory_bytes == 0:
        raise typer.BadParameter("it must be more than 0", param_hint="--memory")
    try:
        allowlist = MediaAllowlist.of(allow_image_folder or (), allow_image_host or ())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--allow-image-host") from None
    os.environ[FORMAT_VARIABLE] = log_format
    prepare_process(logging.INFO, status_on_terminate=0)
    daemon.serve(
        Choice(models or (), options, chat_template, fim_model, config, idle_seconds), host, port,
        memory=memory_bytes, fim_deadline_ms=fim_deadline_ms, allowlist=allowlist,
        api_key=api_key and api_key.strip(), allowed_hosts=allow_host or (), allowed_origins=allow_origin or (),
    )  # fmt: skip
