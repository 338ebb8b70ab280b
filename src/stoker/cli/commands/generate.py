"""`stoker generate`."""

import logging
import sys
from typing import Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.flags import ModelName, TemplateFile, with_engine_flags
from stoker.cli.process import prepare_process
from stoker.cli.shared_flags import MaxTokens, Seed, System
from stoker.cli.ui.piped import message_from
from stoker.cli.ui.terminal import harmless, note
from stoker.options import EngineOptions


@with_engine_flags
def generate(
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The user's message. Piped text follows it.")
    ] = None,
    *,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="0 is greedy.")] = 0.0,
    seed: Seed = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole reply as JSON.")] = False,
    stdin: Annotated[
        bool | None, typer.Option("--stdin/--no-stdin", help="Wait for piped text however long, or ignore it.")
    ] = None,
    chat_template: TemplateFile = None,
    options: EngineOptions,
) -> None:
    """Answer one message and exit."""
    from stoker.library.model import load

    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": message_from(prompt, stdin)})
    prepare_process(logging.WARNING)
    with load(model, chat_template=chat_template, **asdict(options)) as loaded:
        completion = loaded.chat(messages, max_tokens=max_tokens, temperature=temperature, seed=seed)
        for piece in [completion.result().to_json()] if as_json else completion.strings():
            sys.stdout.buffer.write((harmless(piece) if sys.stdout.isatty() else piece).encode())
            sys.stdout.buffer.flush()
        print(flush=True)
        if (reply := completion.result()).finish_reason == "length":
            tokens = reply.usage.completion_tokens
            limit = "--max-tokens" if tokens == max_tokens else f"the context of {loaded.context}"
            note(f"the reply was cut after {tokens} tokens, by {limit}")
