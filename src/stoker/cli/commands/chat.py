"""`stoker chat`."""

import logging
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.commands import prepare_process
from stoker.cli.commands.flags import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    ApiKey,
    Host,
    MaxTokens,
    ModelName,
    Port,
    Seed,
    System,
    TemplateFile,
    with_engine_flags,
)
from stoker.cli.ui.terminal import note
from stoker.errors import ModelError, StokerError
from stoker.options import EngineOptions

if TYPE_CHECKING:
    from stoker.client.chats import Chats
    from stoker.client.server import Client

_MIN_P = 0.05  # many models have no sampling defaults, and ramble if the whole distribution is sampled


@with_engine_flags
def chat(
    ctx: typer.Context,
    model: ModelName,
    session: Annotated[str | None, typer.Argument(metavar="ID", help="The session to resume.")] = None,
    *,
    resume: Annotated[bool, typer.Option("--resume", help="Resume ID, or the newest chat with MODEL.")] = False,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", min=0, help="Default: the model's own.")] = None,
    seed: Seed = None,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    api_key: ApiKey = None,
    chat_template: TemplateFile = None,
    options: EngineOptions,
) -> None:
    """Chat with a model, through a running server if it serves that model."""
    if session is not None and not resume:
        raise typer.BadParameter("it needs --resume; to ask one question, use stoker generate", param_hint="ID")
    if resume and system:
        raise typer.BadParameter("a resumed chat keeps its system message", param_hint="--system")
    if session and model.startswith("sess_"):  # --resume ID MODEL
        model, session = session, model

    from stoker.cli.ui.chat import ChatLoop
    from stoker.client.chats import Chats
    from stoker.client.server import Client

    prepare_process(logging.WARNING)
    sources = (ctx.get_parameter_source(name) for name in ("chat_template", *options.__struct_fields__))
    # A server would ignore the loading flags, so any of them forces a local load.
    has_flags = any(source and source.name == "COMMANDLINE" for source in sources)
    server = Client(host, port, api_key)
    with ExitStack() as cleanup:
        chats = None if has_flags else _served(server, model)
        if chats:
            where = f"on the server at {server.url}"
        else:
            from stoker.library.model import load

            loaded = cleanup.enter_context(load(model, chat_template=chat_template, **asdict(options)))
            chats = Chats.local(loaded)
            where = "loaded here"
        resumed = (session or chats.newest()) if resume else None
        sampling = {"min_p": _MIN_P} if temperature is None else {"temperature": temperature}
        loop = ChatLoop(chats, system, {"max_tokens": max_tokens, "seed": seed, **sampling})
        loop.run(f"{chats.model}, {where}, with a context of {chats.context} tokens.", resumed)


def _served(server: "Client", model: str) -> "Chats | None":
    from stoker.client.chats import Chats
    from stoker.client.server import NoServerError

    try:
        served = server.find(model)
    except StokerError as error:
        if not isinstance(error, NoServerError):
            note(f"loading the model here: {error}")
        return None
    if served and "generate" not in served.capabilities:
        raise ModelError(f"{served.id} cannot chat: it can only {served.capabilities[0]}")
    return Chats.remote(server, server.load(served)) if served else None
