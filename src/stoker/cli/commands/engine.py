import logging
from typing import Annotated, Literal

import typer

from stoker.cli.commands import prepare_process
from stoker.cli.commands.flags import ModelName, with_engine_flags
from stoker.options import BOOTSTRAP_PORT, EngineLaunch, EngineOptions
from stoker.system import replace_process


@with_engine_flags
def engine(
    model: ModelName,
    *,
    connect: Annotated[str, typer.Option(metavar="ADDRESS", help="The frontend's ZeroMQ handshake address.")],
    index: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="This engine's data-parallel rank.")] = 0,
    role: Annotated[Literal["both", "prefill", "decode"], typer.Option(help="For disaggregated prefill.")] = "both",
    bootstrap_host: Annotated[
        str, typer.Option(metavar="HOST", help="Where a prefill engine serves its KV blocks.")
    ] = "127.0.0.1",
    bootstrap_port: Annotated[
        int, typer.Option(metavar="PORT", min=0, max=65535, help="The port at that host; 0 picks a free one.")
    ] = BOOTSTRAP_PORT,
    options: EngineOptions,
) -> None:
    """Run the engine alone, behind another frontend."""
    from stoker.engine_client.processes import engine_environment
    from stoker.models.hub.locate import locate, with_paths_located

    prepare_process(logging.WARNING)
    name, path, adapter = locate(model, options)
    command = EngineLaunch(
        path=str(path),
        name=name,
        connect=connect,
        options=with_paths_located(options, adapter),
        index=index,
        role=role,
        bootstrap_host=bootstrap_host,
        bootstrap_port=bootstrap_port,
    ).command()
    replace_process(command, engine_environment())
