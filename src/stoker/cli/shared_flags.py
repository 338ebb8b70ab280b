"""The flags that verbs which generate, or which use a running server, have in common."""

from typing import Annotated

import typer

from stoker.cli.flags import flag

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8377

Host = Annotated[str, flag("host", "Where a running server listens.", metavar="HOST")]
Port = Annotated[int, flag("port", "Its port.", min=0, max=65535, metavar="PORT")]
ApiKey = Annotated[str | None, flag("api_key", "Its API key.", metavar="KEY")]

MaxTokens = Annotated[int | None, typer.Option(metavar="N", min=0, help="Most tokens in a reply.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
