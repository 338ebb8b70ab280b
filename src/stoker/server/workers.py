"""The threads on which requests are parsed, rendered and tokenized."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# A worker may wait for an image host, the disk or memory, so the pool is large enough that no request waits for a
# thread. Threads start only when none is idle. The work that needs much memory has limits of its own.
_WORKERS = ThreadPoolExecutor(1024, "stoker-worker")


async def run_on_worker(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_WORKERS.submit(work))
