"""The threads on which requests are parsed, rendered and tokenized."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# A worker may wait for an image host, the disk or memory, so there are far more than cores, and than image downloads.
MAX_WORKERS = 256


class Workers:
    """A thread starts only when none is idle. The work that needs much memory has limits of its own."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MAX_WORKERS, "stoker-worker")

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._pool.submit(work))
