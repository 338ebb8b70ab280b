import logging
import os
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from stoker.api.keep_alive import parse_keep_alive
from stoker.cli.commands import prepare_process, usage_errors
from stoker.cli.commands.flags import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    MODEL_HELP,
    OnOverflow,
    TemplateFile,
    TemplateKwargs,
    flag,
    with_fleet_flags,
)
from stoker.errors import RequestError
from stoker.logs import FORMAT_VARIABLE, exit_if_a_thread_fails
from stoker.options import EngineOptions, chat_defaults, parse_api_key, parse_size

log = logging.getLogger(__name__)

_FOLDER_HELP = "A folder that file: image URLs may point into. Repeatable."
_HOST = re.compile(r"[^\s/,]+/*")
_ORIGIN = re.compile(r"[^\s/,]+://[^\s/,]*/*|[^\s/,]*\*[^\s/,]*|null")


@with_fleet_flags
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Default: the models on disk.")
    ] = None,
    *,
    host: Annotated[str, flag("host", "HOST", "The address to listen on.")] = DEFAULT_HOST,
    port: Annotated[int, flag("port", "PORT", "The port; 0 picks a free one.", min=0, max=65535)] = DEFAULT_PORT,
    config: Annotated[Path | None, flag("config", "FILE", "A TOML file of models and API keys.")] = None,
    keep_alive: Annotated[
        str | None, flag("keep_alive", "TIME", "Idle time before unloading. Default: 5m; never for a single model.")
    ] = None,
    memory: Annotated[
        str | None, flag("memory", "SIZE", "Memory for all models together. Default: what is free.")
    ] = None,
    fim_model: Annotated[
        str | None, flag("fim_model", "MODEL", "The model that takes every fill-in-the-middle request.")
    ] = None,
    fim_deadline_ms: Annotated[
        int, flag("fim_deadline_ms", "MS", "Reply with no text to a FIM request queued this long.", min=0)
    ] = 0,
    api_key: Annotated[str | None, flag("api_key", "KEY", "The key that clients must send to the API.")] = None,
    tls_cert: Annotated[
        Path | None, flag("tls_cert", "FILE", "Serve HTTPS with this PEM certificate, followed by its chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, flag("tls_key", "FILE", "The certificate's PEM private key, if it is in another file.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, flag("allow_host", "NAME", "A host name that clients may connect to. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, flag("allow_origin", "ORIGIN", "A web origin that may use this server. Repeatable.")
    ] = None,
    allow_image_folder: Annotated[
        list[Path] | None, flag("allow_image_folder", "FOLDER", _FOLDER_HELP, exists=True, file_okay=False)
    ] = None,
    allow_image_host: Annotated[
        list[str] | None, flag("allow_image_host", "HOST", "A host to fetch clients' image URLs from. Repeatable.")
    ] = None,
    allow_downloads: Annotated[
        bool, flag("allow_downloads", None, "Let an admin pull and delete models over HTTP and on the web page.")
    ] = False,
    log_format: Annotated[Literal["text", "json"], flag("log_format", None, "The format of log lines.")] = "text",
    chat_template: TemplateFile = None,
    chat_template_kwargs: TemplateKwargs = None,
    overflow: OnOverflow = None,
    options: EngineOptions,
) -> None:
    """Serve models over an OpenAI-compatible HTTP API."""
    from stoker.images.allowlist import MediaAllowlist
    from stoker.server import daemon
    from stoker.server.config import Config, read_config
    from stoker.server.models.specs import ServeArgs
    from stoker.server.tls import load_tls

    with usage_errors():
        _refuse_empty_variables(api_key=api_key, tls_cert=tls_cert, tls_key=tls_key, config=config)
        api_key = None if api_key is None else parse_api_key(api_key)
        tls = load_tls(tls_cert, tls_key)
        defaults = chat_defaults(chat_template_kwargs, overflow)
        idle_seconds = parse_keep_alive(keep_alive)
        memory_bytes = parse_size(memory, "memory") if memory else None
        if memory_bytes == 0:
            raise RequestError("it must be more than 0", param="memory")
        try:
            allowlist = MediaAllowlist.of(allow_image_folder or (), allow_image_host or ())
        except ValueError as error:
            raise RequestError(str(error), param="allow_image_host") from None
    os.environ[FORMAT_VARIABLE] = log_format
    prepare_process(logging.INFO, status_on_terminate=0)
    exit_if_a_thread_fails()
    _warn_of_unusable_access(api_key, allow_host or [], allow_origin or [])
    tables = read_config(config, api_key) if config else Config()
    daemon.serve(
        ServeArgs(models or (), options, chat_template, fim_model, tables, idle_seconds, defaults), host, port,
        memory=memory_bytes, fim_deadline_ms=fim_deadline_ms, allowlist=allowlist, tls=tls,
        api_key=api_key, allowed_hosts=allow_host or (), allowed_origins=allow_origin or (),
        allow_downloads=allow_downloads,
    )  # fmt: skip


def _refuse_empty_variables(**values: object) -> None:
    """Typer reads an empty variable as unset. For these settings, that would leave the server open."""
    for name, value in values.items():
        if value is None and os.environ.get(f"STOKER_{name.upper()}") == "":
            raise RequestError("the variable is empty; give it a value, or unset it", param=name)


def _warn_of_unusable_access(api_key: str | None, hosts: list[str], origins: list[str]) -> None:
    if api_key and not api_key.isascii():
        log.warning("--api-key is not ASCII, so browsers and most SDKs cannot send it")
    for host in hosts:
        if not _HOST.fullmatch(host):
            log.warning("--allow-host %r matches no request; write one name, such as box.lan", host)
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            log.warning("--allow-origin %r matches no request; write one origin, such as https://box.lan:3000", origin)
