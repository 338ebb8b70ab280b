import logging
import sys
from typing import Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.commands import prepare_process
from stoker.cli.commands.flags import MaxTokens, ModelName, Seed, System, TemplateFile, with_engine_flags
from stoker.cli.ui.terminal import note, read_message, sanitize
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
        bool | None, typer.Option("--stdin/--no-stdin", help="Always wait for piped text, or never read it.")
    ] = None,
    chat_template: TemplateFile = None,
    options: EngineOptions,
) -> None:
    """Answer one message and exit."""
    from stoker.library.model import load

    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": read_message(prompt, stdin)})
    prepare_process(logging.WARNING)
    with load(model, chat_template=chat_template, **asdict(options)) as loaded:
        completion = loaded.chat(messages, max_tokens=max_tokens, temperature=temperature, seed=seed)
        for piece in [completion.result().to_json()] if as_json else completion.strings():
            sys.stdout.buffer.write((sanitize(piece) if sys.stdout.isatty() else piece).encode())
            sys.stdout.buffer.flush()
        print(flush=True)
        if (reply := completion.result()).finish_reason == "length":
            tokens = reply.usage.completion_tokens
            limit = "--max-tokens" if tokens == max_tokens else f"the context of {loaded.context}"
            note(f"the reply was cut after {tokens} tokens, by {limit}")
