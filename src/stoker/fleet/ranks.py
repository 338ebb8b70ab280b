"""Which replica's engine has which rank. Replicas keep asking, so neither side has to hear of the other's end."""

import itertools
import time
from collections.abc import Container
from typing import NamedTuple

ASK_SECONDS = 2
_ABSENT_SECONDS = 3 * ASK_SECONDS


class RankAssignment(NamedTuple):
    address: str
    rank: int
    load: int | None  # the requests that its engine holds, or None while that is not connected


class RankAllocator:
    def __init__(self) -> None:
        self._taken: dict[str, tuple[int, float]] = {}  # by replica: its rank, and when it last asked

    def rank_of(self, replica: str, connected: Container[int]) -> int:
        now = time.monotonic()
        if replica in self._taken:
            rank = self._taken[replica][0]
        else:
            self._taken = {
                other: (rank, asked)
                for other, (rank, asked) in self._taken.items()
                if rank in connected or now < asked + _ABSENT_SECONDS
            }
            ranks = {rank for rank, _ in self._taken.values()}
            rank = next(rank for rank in itertools.count() if rank not in ranks)
        self._taken[replica] = rank, now
        return rank
