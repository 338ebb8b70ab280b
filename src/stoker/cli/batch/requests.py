"""A job whose input is JSON Lines in OpenAI's batch format."""

import asyncio
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stoker.batches.lines import LineError, read_lines
from stoker.batches.requests import BatchRequest, read_requests
from stoker.batches.results import Result
from stoker.cli.batch.job import Job
from stoker.errors import EngineError
from stoker.generation.adapters import Adapters
from stoker.generation.pipeline import Pipeline
from stoker.server.app import app_for_pipeline
from stoker.server.batches.requests import post, result_of


class _Reply(msgspec.Struct):
    stoker: dict[str, Any] = {}


class RequestsJob(Job[BatchRequest]):
    def __init__(self, source: Path, encoding: str | None) -> None:
        super().__init__(source)
        self._encoding = encoding
        self.total = valid = 0
        for request in self.rows():
            self.total += 1
            valid += not request.error
        if not self.total:
            raise LineError(1, "The file is empty")
        if not valid and (first := next(self.rows())).error:
            message = f"{first.error}. No line is a request in OpenAI's batch format; a CSV file needs --prompt"
            raise LineError(first.line, message, param=first.error.param)

    def rows(self) -> Iterator[BatchRequest]:
        return read_requests(read_lines(self.source, self._encoding))

    def attach(self, pipeline: Pipeline) -> None:
        pipeline = copy.copy(pipeline)
        pipeline.adapters = Adapters({})  # `--lora` applies to every request, whichever `model` it names.
        self._app = app_for_pipeline(pipeline)

    async def answer(self, row: BatchRequest) -> Result:
        if row.error:
            self.report(row.line, str(row.error))
            return result_of(row, None)
        while (response := await post(self._app, row)).status == 429:
            await asyncio.sleep(response.retry_after or 1)
        if response.status == 200:
            warnings = msgspec.json.decode(response.body, type=_Reply).stoker.get("warnings", ())
            self.warn(row.line, (warning["message"] for warning in warnings))
        elif response.error["code"] == "engine_unavailable":
            raise EngineError(response.error["message"])
        else:
            self.report(row.line, response.error["message"])
        return result_of(row, response)
