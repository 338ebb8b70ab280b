"""`stoker doctor`."""

from typing import Annotated

import typer

from stoker.cli.flags import MODEL_HELP, with_engine_flags
from stoker.cli.shared_flags import DEFAULT_HOST, DEFAULT_PORT, ApiKey, Host, Port
from stoker.options import EngineOptions


@with_engine_flags
def doctor(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    *,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    api_key: ApiKey = None,
    options: EngineOptions,
) -> None:
    """Describe this machine, and say whether a model fits."""
    from stoker.cli import findings
    from stoker.cli.ui.terminal import print_columns
    from stoker.client.server import Server

    runtimes = findings.survey_runtimes()
    rows = [*findings.machine(options, runtimes), findings.server(Server(host, port, api_key))]
    try:
        for row in findings.model(model, options, runtimes) if model is not None else ():
            rows.append(row)  # those before a failure are printed too
    finally:
        print_columns(rows)
