"""Assigns ranks to replicas. Replicas poll, so neither side has to be told when the other dies."""

import itertools
import time
from collections.abc import Container
from typing import NamedTuple

POLL_SECONDS = 2
_RANK_TIMEOUT = 3 * POLL_SECONDS


class RankAssignment(NamedTuple):
    address: str
    rank: int
    load: int | None  # the engine's request count, or None while it is disconnected


class RankAllocator:
    def __init__(self) -> None:
        self._taken: dict[str, tuple[int, float]] = {}  # by replica: its rank, and when it last polled

    def rank_of(self, replica: str, connected: Container[int]) -> int:
        now = time.monotonic()
        if replica in self._taken:
            rank = self._taken[replica][0]
        else:
            self._taken = {
                other: (rank, polled)
                for other, (rank, polled) in self._taken.items()
                if rank in connected or now < polled + _RANK_TIMEOUT
            }
            ranks = {rank for rank, _ in self._taken.values()}
            rank = next(rank for rank in itertools.count() if rank not in ranks)
        self._taken[replica] = rank, now
        return rank
