"""`stoker generate`."""

import logging
import sys
from typing import Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.flags import ModelName, TemplateFile, with_engine_flags
from stoker.cli.process import prepare_process
from stoker.options import EngineOptions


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

    prepare_process(logging.WARNING)
    with load(model, chat_template=chat_template, **asdict(options)) as loaded:
        messages = [{"role": "user", "content": prompt}]
        completion = loaded.chat(messages, max_tokens=max_tokens, temperature=temperature, seed=seed)
        for piece in [completion.result().to_json()] if as_json else completion.strings():
            sys.stdout.buffer.write(piece.encode())
            sys.stdout.buffer.flush()
        print()
