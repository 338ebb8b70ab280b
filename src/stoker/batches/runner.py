"""The job runner, which `stoker batch` and /v1/batches share."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from stoker.batches.results import Result, Results


class Row(Protocol):
    @property
    def line(self) -> int: ...


R = TypeVar("R", bound=Row)


async def run_rows(
    rows: Iterable[R], answer: Callable[[R], Awaitable[Result]], results: Results, concurrency: int
) -> None:
    """Answers the rows that have no result yet, and writes each result as it finishes.

    A row is read only when it can start. If `answer` raises, or this is cancelled, the rows in flight are cancelled.
    """
    loop = asyncio.get_running_loop()
    remaining = (row for row in rows if not results.was_done(row.line))

    async def work() -> None:
        while (row := await loop.run_in_executor(files, next, remaining, None)) is not None:
            await loop.run_in_executor(files, results.add, row.line, await answer(row))

    with ThreadPoolExecutor(1, "stoker-batch") as files:  # Leaving it waits for a write that has begun.
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
