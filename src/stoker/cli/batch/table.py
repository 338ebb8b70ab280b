"""A job whose input is a CSV file. Each row fills a prompt, and gains columns for the reply."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stoker.api.replies import error_code, json_line
from stoker.batches.lines import LineError, read_lines
from stoker.batches.results import Result
from stoker.batches.tables import Table, TableRow, column_key, csv_line
from stoker.cli.batch.job import Job
from stoker.cli.batch.prompts import PromptTemplate
from stoker.errors import EngineError, RequestError
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.keywords import chat_request
from stoker.request_warnings import collect_warnings
from stoker.tasks.scoring import probabilities, submit_labels
from stoker.text.schemas import branches, properties_of

_SETTINGS = ("json_schema", "labels", "temperature", "seed")  # An error in one of these would fail every row.


class Task(NamedTuple):
    """What is asked of each row. It has at most one of `schema` and `labels`."""

    prompt: PromptTemplate
    system: str | None
    schema: dict[str, Any] | None
    labels: list[str] | None
    sampling: dict[str, Any]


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
        self._fields = [*{key: None for one in branches(task.schema, task.schema or {}) for key in properties_of(one)}]
        if task.labels:
            self._added = ["label", *(f"p_{label}" for label in task.labels)]
        else:
            self._added = [*self._fields, "reply"] if task.schema is not None else ["reply", "finish_reason"]
        self._names = _distinct([*self._table.columns, *self._added, "error"])
        self._delimiter = {".jsonl": None, ".tsv": "\t"}.get(output_suffix.lower(), ",")
        if self._delimiter:
            self.header = csv_line(self._names, self._delimiter)

    def rows(self) -> Iterator[TableRow]:
        return self._table.rows()

    def attach(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def answer(self, row: TableRow) -> Result:
        try:
            with await asyncio.to_thread(self._submit, row) as completion:
                reply = await completion
            self.warn(row.line, (warning.message for warning in reply.warnings))
            return Result(self._line([*row.cells, *self._values(row, reply), None]))
        except (RequestError, EngineError) as error:
            about_row = error_code(error) in ("context_length_exceeded", "request_too_large")
            if error_code(error) == "engine_unavailable" or (
                getattr(error, "param", None) in _SETTINGS and not about_row
            ):
                raise
            self.report(row.line, str(error))
            return Result(
                self._line([*row.cells, *[None] * len(self._added), f"line {row.line}: {error}"]), failed=True
            )

    @collect_warnings()
    def _submit(self, row: TableRow) -> Completion:
        if row.error:
            raise RequestError(row.error)
        task = self._task
        cells = {name: row.cells[position].strip() for name, position in self._table.positions.items()}
        if not any(cells.values()):
            raise RequestError(f"The row has nothing in {' or '.join(cells)}")
        messages = [{"role": "system", "content": task.system}] if task.system else []
        messages.append({"role": "user", "content": task.prompt.fill(cells)})
        request = chat_request(messages, json_schema=task.schema, priority="background", **task.sampling)
        return submit_labels(self._pipeline, request, task.labels) if task.labels else self._pipeline.submit(request)

    def _values(self, row: TableRow, reply: Reply) -> list[Any]:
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
        except msgspec.DecodeError:  # The schema also allows something else than an object.
            fields = {}
        return [*(_value(fields[name]) if name in fields else None for name in self._fields), reply.text]

    def _line(self, values: Sequence[Any]) -> bytes:
        if self._delimiter is None:
            return json_line(dict(zip(self._names, values, strict=True)))
        texts = (
            "" if one is None else one if isinstance(one, str) else msgspec.json.encode(one).decode() for one in values
        )
        return csv_line(texts, self._delimiter)


def _value(raw: msgspec.Raw) -> str | msgspec.Raw | None:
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
