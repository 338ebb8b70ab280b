import csv
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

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
from stoker.cli.ui.terminal import decode
from stoker.errors import RequestError, StokerError
from stoker.options import EngineOptions, chat_defaults

if TYPE_CHECKING:
    from stoker.cli.batch.job import Job

_FAILED_ROWS_STATUS = 3
_SCHEMA_KEYWORDS = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_INPUT_HELP = "JSON Lines in OpenAI's batch format or, with --prompt, a CSV file."
_OUTPUT_HELP = "The results. With --prompt it is CSV, unless it ends in .tsv or .jsonl."


@with_engine_flags
def batch(
    model: ModelName,
    source: Annotated[Path, typer.Argument(metavar="IN", help=_INPUT_HELP)],
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The message for each row, in which {name} is a column's cell.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Read --prompt from this file.")] = None,
    system: System = None,
    schema: Annotated[
        str | None, typer.Option(metavar="FILE|JSON", help="A JSON Schema for the reply. Each property gets a column.")
    ] = None,
    labels: Annotated[
        list[str] | None, typer.Option(metavar="A,B,...", help="Classify each row, with each label's probability.")
    ] = None,
    max_tokens: MaxTokens = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", min=0, help="Default: 0, which is greedy.")] = None,
    seed: Seed = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The input's encoding, such as cp1252. Default: UTF-8 or UTF-16.")
    ] = None,
    chat_template: TemplateFile = None,
    chat_template_kwargs: TemplateKwargs = None,
    options: EngineOptions,
) -> None:
    """Answer every row of a file. After an interruption, the same command resumes."""
    from stoker.cli.batch.output import Output
    from stoker.cli.commands.loading import load

    sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with usage_errors():
        defaults = chat_defaults(chat_template_kwargs)
        _check_encoding(encoding)
        if prompt_file:
            _refuse({"prompt": prompt}, "it cannot be combined with --prompt-file")
            prompt = _read_text(prompt_file)
        if prompt is None:
            reason = "it needs --prompt and a CSV file; in JSON Lines, each request has its own settings"
            _refuse({"system": system, "schema": schema, "labels": labels, **sampling}, reason)
        if labels:
            _refuse({"schema": schema, **sampling}, "it cannot be combined with --labels, which generates no text")
        json_schema, label_list = _read_schema(schema), _read_labels(labels)
    _check_files(source, output)
    _check_suffixes(source, output, has_prompt=prompt is not None)
    prepare_process(logging.WARNING)

    job: Job[Any]
    with _input_errors(source):
        if prompt is None:
            from stoker.cli.batch.requests import RequestsJob

            job = RequestsJob(source, encoding)
        else:
            from stoker.cli.batch.prompts import PromptTemplate
            from stoker.cli.batch.table import TableJob, Task

            sampling["temperature"] = None if labels else temperature or 0
            with usage_errors():
                task = Task(PromptTemplate(prompt), system, json_schema, label_list, sampling)
            job = TableJob(source, encoding, task, output.suffix)

    flags: dict[str, Any] = {
        "prompt": prompt,
        "system": system,
        "schema": json_schema,
        "labels": label_list,
        **sampling,
    }
    flags |= {"encoding": encoding, "context": options.context, "chat_template_kwargs": defaults.chat_template_kwargs}
    flags["chat_template"] = chat_template and _digest(chat_template)
    # The order of a schema's properties matters, and comparing them as text keeps it.
    settings = {f"--{name}".replace("_", "-"): msgspec.json.encode(value).decode() for name, value in flags.items()}
    settings["input"] = _digest(source)
    with Output(output) as claimed:
        claimed.check(settings)
        keywords = msgspec.structs.asdict(defaults) | msgspec.structs.asdict(options)
        keywords["max_queue"] = None  # The job bounds its own queue, and a refusal would fail a good row.
        with load(model, chat_template=chat_template, **keywords) as loaded, _input_errors(source):
            pipeline = loaded._pipeline
            settings["model, or its --weights or --kv-bits"] = pipeline.engine_info.fingerprint or pipeline.name
            settings["model's adapter"] = pipeline.adapter.digest if pipeline.adapter else ""
            failed = job.run(pipeline, claimed, settings)
    if failed:
        raise typer.Exit(_FAILED_ROWS_STATUS)


def _refuse(flags: dict[str, Any], reason: str) -> None:
    for name, value in flags.items():
        if value is not None:
            raise RequestError(reason, param=name)


def _check_encoding(name: str | None) -> None:
    try:
        "".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise RequestError(f"{name!r} is not a known encoding; try cp1252 or utf-8", param="encoding") from None


def _check_files(source: Path, output: Path) -> None:
    source.stat()  # Its error names the cause.
    if not source.is_file():
        raise StokerError(f"{source} is not a regular file, so a job could not read it again")
    if str(output) == "-":
        raise StokerError("the output must be a file, so that the job can be resumed from it")
    if output.exists() and output.samefile(source):
        raise StokerError(f"{output} is the input; name another output")


def _check_suffixes(source: Path, output: Path, *, has_prompt: bool) -> None:
    """A file's name must not promise another format than it has."""
    for file in (source, output):
        if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
            raise StokerError(f"{file}: {file.suffix} files are not supported; use CSV")
    if has_prompt and source.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        raise StokerError(f"{source}: --prompt needs a CSV file; in JSON Lines, each request has its own prompt")
    if has_prompt and output.suffix.lower() in (".json", ".ndjson"):
        raise StokerError(f"{output}: the output is CSV, or JSON Lines if its name ends in .jsonl")
    if not has_prompt and output.suffix.lower() in (".csv", ".tsv"):
        raise StokerError(f"{output}: without --prompt the output is JSON Lines; a CSV file needs --prompt")


def _read_text(file: Path) -> str:
    return decode(file.read_bytes(), str(file))


def _read_schema(given: str | None) -> dict[str, Any] | None:
    if given is None:
        return None
    try:
        text = given if given.lstrip().startswith("{") else _read_text(Path(given))
        schema = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"it is not a JSON object: {error}", param="schema") from None
    if not _SCHEMA_KEYWORDS & schema.keys():  # JSON Schema ignores unknown keys, so this would allow any reply.
        example = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
        raise RequestError(f"it has no type; a JSON Schema looks like {example}", param="schema")
    return schema


def _read_labels(given: list[str] | None) -> list[str] | None:
    """Each value is a line of CSV, so a label with a comma can be quoted."""
    from stoker.tasks.scoring import check_labels

    if not given:
        return None
    lines = (line for value in given for line in value.splitlines())
    labels = [label.strip() for row in csv.reader(lines, skipinitialspace=True) for label in row if label.strip()]
    if len(labels) < 2:
        raise RequestError("it needs at least two labels, with commas between them", param="labels")
    return check_labels(labels)


def _digest(file: Path) -> str:
    import hashlib

    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@contextmanager
def _input_errors(source: Path) -> Iterator[None]:
    from stoker.batches.lines import LineError

    try:
        yield
    except LineError as error:
        advice = (
            "; save it as UTF-8, or name its encoding, as in --encoding cp1252" if error.param == "encoding" else ""
        )
        raise StokerError(f"{source}:{error.line}: {error}{advice}") from None
