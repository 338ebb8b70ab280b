import logging
from typing import Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.commands import prepare_process, usage_errors
from stoker.cli.commands.flags import ModelName, Seed, with_engine_flags
from stoker.cli.transcription.destinations import Format, plan_destinations
from stoker.options import EngineOptions

_OUTPUT_HELP = "A file, or a folder that gets a file for each input. Default: standard output."
_FORMAT_HELP = "Default: what the output's name ends in, or else text."


@with_engine_flags
def transcribe(
    model: ModelName,
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="An audio or video file; - is standard input.")],
    *,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)] = None,
    format: Annotated[Format | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    language: Annotated[
        str | None, typer.Option(metavar="CODE", help="The spoken language, such as en. Default: it is detected.")
    ] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write English, whatever is spoken.")] = False,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Text whose spelling and style to follow, such as names.")
    ] = None,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, max=1, help="0 is greedy.")] = 0.0,
    seed: Seed = None,
    options: EngineOptions,
) -> None:
    """Turn speech into text or subtitles."""
    from stoker.audio.decoding import require_decoder
    from stoker.cli.commands.loading import load
    from stoker.cli.transcription.job import transcribe_files

    with usage_errors():
        format, destinations = plan_destinations(files, output, format)
    require_decoder()
    prepare_process(logging.WARNING)
    settings = {
        "language": language,
        "translate": translate,
        "prompt": prompt,
        "temperature": temperature,
        "seed": seed,
    }
    keywords = asdict(options) | {"max_queue": None}  # The command bounds its own queue.
    with load(model, for_speech=True, **keywords) as loaded, usage_errors():
        succeeded = transcribe_files(loaded, destinations, format, settings)
    if not succeeded:
        raise typer.Exit(1)
