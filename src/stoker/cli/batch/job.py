"""Runs a job of `stoker batch` to its end, and tells the user how it goes."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, Generic

from stoker.batches.results import Result, Results
from stoker.batches.runner import R, run_rows
from stoker.cli.batch.output import Output
from stoker.cli.ui.terminal import note
from stoker.errors import StokerError
from stoker.generation.pipeline import Pipeline
from stoker.progress import ItemProgress
from stoker.tasks.window import window_width

_REDRAW_SECONDS, _NOTE_SECONDS = 0.25, 30
_MAX_WARNINGS = 20
_MAX_LISTED_LINES = 10


class Job(ABC, Generic[R]):
    """Making a job reads its whole input, so that a fault in the file is reported before the model loads."""

    total: int
    header = b""
    choices = 1  # the engine's requests for each row

    def __init__(self, source: Path) -> None:
        self.source = source
        self._stamp = self._read_stamp()
        self._progress = ItemProgress(None)
        self._warnings: set[str] = set()

    @abstractmethod
    def rows(self) -> Iterator[R]: ...

    @abstractmethod
    def attach(self, pipeline: Pipeline) -> None:
        """Gives the job its model. Raises if that could answer no row."""

    @abstractmethod
    async def answer(self, row: R) -> Result:
        """Raises only if the job must stop. The row then has no result, so the next run does it."""

    def report(self, line: int, message: str) -> None:
        self._progress.clear()
        note(f"{self.source}:{line}: {message}")

    def warn(self, line: int, messages: Iterable[str]) -> None:
        """Shows each warning once, since most apply to every row, with at most their numbers changed."""
        for message in messages:
            kind = re.sub(r"\d+", "", message)
            if kind not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
                self._warnings.add(kind)
                self.report(line, f"warning: {message}")

    def run(self, pipeline: Pipeline, output: Output, settings: dict[str, Any]) -> int:
        """Returns the number of rows that have failed, in this run and in earlier ones."""
        self.attach(pipeline)
        with closing(output.open(settings, self.total, self.header)) as results:
            if results.set_aside:
                note(f"the output ended in a partial result or in added text, which is now in {results.set_aside}")
            if 0 < results.done < self.total:
                note(f"resuming after {results.done:,} of {self.total:,} rows")
            try:
                asyncio.run(self._run(results, window_width(pipeline.engine, self.choices)))
            except KeyboardInterrupt:
                note(f"stopped after {results.done:,} of {self.total:,} rows; run the same command to resume")
                raise
            output.finish(results)
            note(_summary(results))
            return results.failed

    async def _run(self, results: Results, concurrency: int) -> None:
        self._progress = ItemProgress(self.total, results.done)
        showing = asyncio.create_task(self._show_progress(results))
        try:
            await run_rows(self._unchanged_rows(), self.answer, results, concurrency)
        finally:
            showing.cancel()
            self._progress.clear()

    def _unchanged_rows(self) -> Iterator[R]:
        """The output must never get a row of another input than the one that it is recorded for."""
        for row in chain(self.rows(), [None]):
            if self._read_stamp() != self._stamp:
                raise StokerError(f"{self.source} has changed since the job started")
            if row is not None:
                yield row

    def _read_stamp(self) -> tuple[int, int]:
        status = self.source.stat()
        return status.st_size, status.st_mtime_ns

    async def _show_progress(self, results: Results) -> None:
        due = time.monotonic() + _NOTE_SECONDS
        while True:
            await asyncio.sleep(_REDRAW_SECONDS)
            self._progress.draw(results.done)
            if not self._progress.draws and time.monotonic() >= due:
                due += _NOTE_SECONDS
                note(self._progress.describe(results.done))


def _summary(results: Results) -> str:
    summary = f"{results.done - results.failed:,} of {results.total:,} rows succeeded"
    if not results.failed:
        return summary
    lines = ", ".join(map(str, results.failed_lines()[:_MAX_LISTED_LINES]))
    if results.failed > _MAX_LISTED_LINES:
        lines += " and others"
    return f"{summary}; the output says why {'lines' if results.failed > 1 else 'line'} {lines} failed"
