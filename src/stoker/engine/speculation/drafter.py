"""The interface of a drafter."""

from collections.abc import Iterator
from typing import Protocol

from stoker.engine.scheduling.sequence import Sequence
from stoker.protocol.engine import Forget


class Drafter(Protocol):
    def acceptance_probs(self, sequence: Sequence) -> Iterator[float]:
        """Yields each possible draft token's probability of acceptance, given that the earlier ones are accepted."""

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts up to the given count for each sequence. `acceptance_probs` must have been called for each."""

    def release(self, sequence: Sequence) -> None:
        """Drops the state of a finished sequence."""

    def forget(self, what: Forget) -> None:
        """Drops these tokens from all caches."""
