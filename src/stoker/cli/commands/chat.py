import logging
from contextlib import ExitStack
from typing import Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.commands import flags, prepare_process, usage_errors
from stoker.options import EngineOptions, chat_defaults

_MIN_P = 0.05  # many models have no sampling defaults, and ramble if the whole distribution is sampled


@flags.with_engine_flags
def chat(
    ctx: typer.Context,
    model: flags.ModelName,
    session: Annotated[str | None, typer.Argument(metavar="ID", help="The session to resume.")] = None,
    *,
    resume: Annotated[bool, typer.Option("--resume", help="Resume ID, or the newest chat with MODEL.")] = False,
    system: flags.System = None,
    max_tokens: flags.MaxTokens = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", min=0, help="Default: the model's own.")] = None,
    seed: flags.Seed = None,
    host: flags.Host = flags.DEFAULT_HOST,
    port: flags.Port = flags.DEFAULT_PORT,
    api_key: flags.ApiKey = None,
    chat_template: flags.TemplateFile = None,
    chat_template_kwargs: flags.TemplateKwargs = None,
    overflow: flags.OnOverflow = None,
    options: EngineOptions,
) -> None:
    """Chat with a model, through a running server if it serves that model."""
    if session is not None and not resume:
        raise typer.BadParameter("it needs --resume; to ask one question, use stoker generate", param_hint="ID")
    if resume and system:
        raise typer.BadParameter("a resumed chat keeps its system message", param_hint="--system")
    if session and model.startswith("sess_"):  # --resume ID MODEL
        model, session = session, model
    with usage_errors():
        defaults = chat_defaults(chat_template_kwargs, overflow)

    from stoker.cli.ui.chat import ChatLoop, served_chats
    from stoker.client.chats import Chats
    from stoker.client.server import Client

    prepare_process(logging.WARNING)
    settings = {"chat_template": chat_template, **asdict(defaults), **asdict(options)}
    sources = map(ctx.get_parameter_source, settings)
    # A server would ignore the loading flags, so any of them forces a local load.
    has_flags = any(source and source.name == "COMMANDLINE" for source in sources)
    server = Client(host, port, api_key)
    with ExitStack() as cleanup:
        chats = None if has_flags else served_chats(server, model)
        if chats:
            where = f"on the server at {server.url}"
        else:
            from stoker.cli.commands.loading import load
            from stoker.tasks.turns.store import check_store

            check_store()
            loaded = cleanup.enter_context(load(model, **settings))
            chats = Chats.local(loaded)
            where = "loaded here"
        resumed = (session or chats.newest()) if resume else None
        sampling = {"min_p": _MIN_P} if temperature is None else {"temperature": temperature}
        loop = ChatLoop(chats, system, {"max_tokens": max_tokens, "seed": seed, **sampling})
        loop.run(f"{chats.model}, {where}, with a context of {chats.context} tokens.", resumed)
