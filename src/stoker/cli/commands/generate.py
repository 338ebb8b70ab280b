import logging
from typing import Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.commands import prepare_process, usage_errors
from stoker.cli.commands.flags import (
    MaxTokens,
    ModelName,
    Seed,
    System,
    TemplateFile,
    TemplateKwargs,
    with_engine_flags,
)
from stoker.cli.ui.terminal import note, read_message, write_text
from stoker.options import EngineOptions, chat_defaults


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
    chat_template_kwargs: TemplateKwargs = None,
    options: EngineOptions,
) -> None:
    """Answer one message and exit."""
    from stoker.cli.commands.loading import load
    from stoker.cli.ui.reply_status import can_show_progress, show_warnings, with_progress

    with usage_errors():
        defaults = chat_defaults(chat_template_kwargs)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": read_message(prompt, stdin)})
    prepare_process(logging.WARNING)
    with load(model, chat_template=chat_template, **asdict(defaults), **asdict(options)) as loaded:
        completion = loaded.chat(
            messages, max_tokens=max_tokens, temperature=temperature, seed=seed, return_progress=can_show_progress()
        )
        for frame in with_progress(completion.frames()):
            if not as_json:
                write_text("".join(delta.text for delta in frame.choices))
        reply = completion.result()
        write_text(f"{reply.to_json()}\n" if as_json else "\n")
        show_warnings(reply.warnings)
        if reply.finish_reason == "length":
            tokens = reply.usage.completion_tokens
            limit = "--max-tokens" if tokens == max_tokens else f"the context of {loaded.context}"
            note(f"the reply was cut after {tokens} tokens, by {limit}")
