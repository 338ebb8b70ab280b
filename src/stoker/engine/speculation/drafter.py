"""The interface of whatever guesses tokens."""

from collections.abc import Iterator
from typing import Protocol

from stoker.engine.scheduling.sequence import Sequence
from stoker.wire.control import Forget


class Drafter(Protocol):
    def chances(self, sequence: Sequence) -> Iterator[float]:
        """For each token that it could draft next, the chance of acceptance if all before it are accepted."""

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """At most so many tokens for each sequence. It follows `chances` for the same sequences."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has finished."""

    def forget(self, what: Forget) -> None:
        """Keep nothing of these tokens."""
