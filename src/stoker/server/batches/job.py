"""One stored batch, while this server holds its lock: its results so far, and the files that they become."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import msgspec
from filelock import FileLock, Timeout

from stoker.batches.lines import LineError, read_lines
from stoker.batches.records import Batch, BatchError, File, RequestCounts
from stoker.batches.requests import BatchRequest, read_requests
from stoker.batches.results import Results
from stoker.batches.store import MAX_STORED_BYTES, BatchStore
from stoker.errors import StokerError
from stoker.home import make_private


class _Details(msgspec.Struct):
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class _Usage(msgspec.Struct):
    """Responses name these counts differently from the other routes."""

    prompt_tokens: int = 0
    input_tokens: int = 0
    completion_tokens: int = 0
    output_tokens: int = 0
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Body(msgspec.Struct):
    usage: _Usage
    model: str = ""
    system_fingerprint: str | None = None


class _Response(msgspec.Struct):
    body: _Body


class _OutputLine(msgspec.Struct):
    response: _Response


class ClaimedBatch:
    """Its methods block, so the event loop calls them on threads."""

    def __init__(self, store: BatchStore, batch: Batch, lock: FileLock) -> None:
        self.batch = batch
        self.errors: list[BatchError] = []  # These make the batch fail.
        self._store, self._lock = store, lock
        folder, total = store.job_folder(batch), batch.request_counts.total
        try:
            self.results = Results(folder / "results", folder, total)
        except StokerError:  # The results are damaged, and running the requests again restores them.
            (folder / "results").unlink()
            self.results = Results(folder / "results", folder, total)

    @classmethod
    def claim(cls, store: BatchStore, batch: Batch) -> Self | None:
        """Returns None if another server is running the batch, or has ended it. The lock ends with its process."""
        lock = FileLock(make_private(store.job_folder(batch)) / "lock", blocking=False, thread_local=False)
        with ExitStack() as cleanup:
            try:
                cleanup.enter_context(lock)
            except Timeout:
                return None
            if not (batch := store.batch(batch.id)).active:
                return None
            job = cls(store, batch, lock)
            cleanup.pop_all()
            return job

    def close(self) -> None:
        self.results.close()
        self._lock.release()

    def requests(self) -> Iterator[BatchRequest]:
        try:
            yield from read_requests(read_lines(self._store.input_path(self.batch)), [self.batch.endpoint])
        except (FileNotFoundError, LineError):
            return  # `finish` reports that requests are missing.

    def save_progress(self) -> bool:
        """Returns whether the batch may go on. Any server may have cancelled it."""
        self.batch = self._store.batch(self.batch.id)
        if self.batch.request_counts != self._counts():
            self.batch = self._store.update_batch(self.batch.id, self._set_counts)
        if self.results.size > self._store.free_bytes():
            message = f"The results took the key's files over {MAX_STORED_BYTES >> 30} GiB, so the batch was stopped"
            self.errors = [BatchError("storage_limit_exceeded", message)]
        return self.batch.status == "in_progress" and not self.errors

    def finish(self) -> None:
        """Turns the results into an output file and an error file, each in the order of the input."""
        results = self.results
        totals = _Totals()
        output = self._new_file("output") if results.done > results.failed else None
        error = self._new_file("error") if results.failed else None

        def end(batch: Batch) -> None:
            self._set_counts(batch)
            batch.output_file_id, batch.error_file_id = (file.id if file else None for file in (output, error))
            batch.usage, batch.mixed_models = totals.usage(), totals.mixed_models()
            if batch.status == "in_progress" and results.done < results.total and not self.errors:
                self.errors = [BatchError("invalid_file", "The input file is missing, or has been damaged")]
            batch.end(self.errors)

        with ExitStack() as contents:
            if output:
                lines = (totals.count(one.data) for one in results.in_order() if not one.failed)
                contents.enter_context(self._store.new_content(output, lines))
            if error:
                lines = (one.data for one in results.in_order() if one.failed)
                contents.enter_context(self._store.new_content(error, lines))
            self.batch = self._store.update_batch(self.batch.id, end, [file for file in (output, error) if file])

    def _counts(self) -> RequestCounts:
        return RequestCounts(self.results.total, self.results.done - self.results.failed, self.results.failed)

    def _set_counts(self, batch: Batch) -> None:
        batch.request_counts = self._counts()

    def _new_file(self, kind: str) -> File:
        file = File(filename=f"{self.batch.id}_{kind}.jsonl", purpose="batch_output")
        if self.batch.output_expires_after:
            file.expires_at = file.created_at + self.batch.output_expires_after
        return file


class _Totals:
    """What a batch reports about all of its replies."""

    def __init__(self) -> None:
        self._tokens: Counter[str] = Counter()
        self._fingerprints: defaultdict[str, set[str]] = defaultdict(set)  # by model

    def count(self, line: bytes) -> bytes:
        """Returns the line, so that it is counted on its way to the output file."""
        body = msgspec.json.decode(line, type=_OutputLine).response.body
        usage = body.usage
        self._tokens.update(
            input=usage.prompt_tokens or usage.input_tokens,
            output=usage.completion_tokens or usage.output_tokens,
            cached=(usage.prompt_tokens_details or usage.input_tokens_details or _Details()).cached_tokens,
            reasoning=(usage.completion_tokens_details or usage.output_tokens_details or _Details()).reasoning_tokens,
        )
        if body.system_fingerprint:
            self._fingerprints[body.model].add(body.system_fingerprint)
        return line

    def mixed_models(self) -> list[str]:
        return [model for model, fingerprints in self._fingerprints.items() if len(fingerprints) > 1]

    def usage(self) -> dict[str, Any]:
        tokens = self._tokens
        return {
            "input_tokens": tokens["input"],
            "input_tokens_details": {"cached_tokens": tokens["cached"]},
            "output_tokens": tokens["output"],
            "output_tokens_details": {"reasoning_tokens": tokens["reasoning"]},
            "total_tokens": tokens["input"] + tokens["output"],
        }
