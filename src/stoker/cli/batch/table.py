"""A job whose input is a CSV file. Each row fills a prompt, and gains columns for the reply."""

import asyncio
import codecs
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stoker.api.replies import error_code, json_line
from stoker.batches.lines import LineError, detect_encoding, read_lines
from stoker.batches.results import Result
from stoker.batches.tables import Table, TableRow, column_key, csv_line
from stoker.cli.batch.job import Job
from stoker.cli.batch.prompts import PromptTemplate
from stoker.cli.ui.terminal import note
from stoker.errors import EngineError, RequestError
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.keywords import chat_request
from stoker.generation.request.types import Request
from stoker.request_warnings import collect_warnings
from stoker.tasks.scoring import probabilities, submit_labels
from stoker.text.schemas import branches, properties_of


class Task(NamedTuple):
    """What is asked of each row. It has at most one of `schema` and `labels`."""

    prompt: PromptTemplate
    system: str | None
    schema: dict[str, Any] | None
    labels: list[str] | None
    sampling: dict[str, Any]

    def request(self, cells: Mapping[str, str]) -> Request:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": self.prompt.fill(cells)})
        return chat_request(messages, json_schema=self.schema, priority="background", **self.sampling)


class TableJob(Job[TableRow]):
    def __init__(self, source: Path, encoding: str | None, task: Task, output_suffix: str) -> None:
        super().__init__(source)
        self._task = task
        self._table = Table(partial(read_lines, source, encoding), task.prompt.columns)
        self.total = sum(1 for _ in self.rows())
        if not self.total:
            raise LineError(self._table.header_line, "The file has a header, but no rows")
        if self._table.title_lines:
            self.report(self._table.header_line, "this line is the header, so those above it are left out")
        for name in self._table.columns:
            if name and f"{{{name}}}" in (task.system or ""):
                note(f"warning: {{{name}}} in --system stays as it is; only --prompt is filled with cells")
        schemas = branches(task.schema, task.schema or {})
        self._fields = list(dict.fromkeys(name for schema in schemas for name in properties_of(schema)))
        if task.labels:
            self.choices = len(task.labels)
            self._added = ["label", *(f"p_{label}" for label in task.labels)]
        else:
            self._added = [*self._fields, "reply"] if task.schema is not None else ["reply", "finish_reason"]
        self._names = _distinct([*self._table.columns, *self._added, "error"])
        # The output should open in the spreadsheet that saved the input. Excel splits at its locale's delimiter, and
        # reads UTF-8 only after a byte order mark.
        delimiter = ";" if self._table.delimiter == ";" else ","
        self._delimiter = {".jsonl": None, ".tsv": "\t"}.get(output_suffix.lower(), delimiter)
        if self._delimiter:
            plain = {codecs.lookup(one).name for one in (encoding or "utf-8", detect_encoding(source))} == {"utf-8"}
            self.header = (b"" if plain else codecs.BOM_UTF8) + csv_line(self._names, self._delimiter)

    def rows(self) -> Iterator[TableRow]:
        return self._table.rows()

    @collect_warnings()  # The rows report them.
    def attach(self, pipeline: Pipeline) -> None:
        # A chat template that is missing, or that refuses a system message, would fail every row.
        pipeline.input_processor.render_request(self._task.request({name: name for name in self._task.prompt.columns}))
        self._pipeline = pipeline

    async def answer(self, row: TableRow) -> Result:
        try:
            with await asyncio.to_thread(self._submit, row) as completion:
                reply = await completion
            self.warn(row.line, (warning.message for warning in reply.warnings))
            return Result(self._line([*row.cells, *self._added_cells(row, reply), None]))
        except (RequestError, EngineError) as error:
            if _would_fail_every_row(error):
                raise
            self.report(row.line, str(error))
            blanks = [None] * len(self._added)
            return Result(self._line([*row.cells, *blanks, f"line {row.line}: {error}"]), failed=True)

    @collect_warnings()
    def _submit(self, row: TableRow) -> Completion:
        if row.error:
            raise RequestError(row.error)
        task = self._task
        cells = {name: row.cells[position].strip() for name, position in self._table.positions.items()}
        if not any(cells.values()):
            raise RequestError(f"The row has nothing in {' or '.join(cells)}")
        request = task.request(cells)
        return submit_labels(self._pipeline, request, task.labels) if task.labels else self._pipeline.submit(request)

    def _added_cells(self, row: TableRow, reply: Reply) -> list[Any]:
        if self._task.labels:
            chances = probabilities(reply, self._task.labels)
            return [max(chances, key=chances.__getitem__), *chances.values()]
        if self._task.schema is None:
            if reply.finish_reason == "length":
                self.warn(row.line, ["a reply was cut, by --max-tokens or the context; its finish_reason is length"])
            return [reply.text, reply.finish_reason]
        if reply.finish_reason != "stop":
            raise RequestError(
                f"The JSON was cut after {reply.usage.completion_tokens} tokens, by --max-tokens or the context"
            )
        try:  # Numbers keep the digits that the model wrote.
            fields = msgspec.json.decode(reply.text, type=dict[str, msgspec.Raw]) if self._fields else {}
        except msgspec.DecodeError:  # The schema also allows values other than objects.
            fields = {}
        return [*(_field_cell(fields[name]) if name in fields else None for name in self._fields), reply.text]

    def _line(self, values: Sequence[Any]) -> bytes:
        if self._delimiter is None:
            return json_line(dict(zip(self._names, values, strict=True)))
        texts = (
            "" if one is None else one if isinstance(one, str) else msgspec.json.encode(one).decode() for one in values
        )
        return csv_line(texts, self._delimiter)


def _would_fail_every_row(error: RequestError | EngineError) -> bool:
    if error_code(error) in ("context_length_exceeded", "request_too_large"):
        return False
    in_a_flag = getattr(error, "param", None) in ("json_schema", "labels", "temperature", "seed")
    return in_a_flag or error_code(error) == "engine_unavailable"


def _field_cell(raw: msgspec.Raw) -> str | msgspec.Raw | None:
    """A string loses its quotes, and any other value stays JSON, on one line."""
    try:
        text: str | None = msgspec.json.decode(raw, type=str | None)
    except msgspec.DecodeError:
        return msgspec.Raw(msgspec.json.format(raw, indent=0))
    return text


def _distinct(names: Sequence[str]) -> list[str]:
    """Numbers a name that an earlier column has, as in `label_2`, and names a column that has none."""
    taken: dict[str, str] = {}
    for position, name in enumerate(names, 1):
        name = name or f"column_{position}"
        candidates = (f"{name}_{number}" if number > 1 else name for number in count(1))
        free = next(one for one in candidates if column_key(one) not in taken)
        taken[column_key(free)] = free
    return list(taken.values())
