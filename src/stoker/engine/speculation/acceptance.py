"""Measures how often draft tokens of each kind have been accepted."""

from collections.abc import Hashable

_PRIOR_WEIGHT = 4


class AcceptanceRates:
    """A bucket's rate averages over about `window` of its recent outcomes."""

    def __init__(self, window: int) -> None:
        self._decay = 1 - 1 / window
        self._counts: dict[Hashable, tuple[float, float]] = {}  # the tokens that were accepted, and all tokens

    def add(self, bucket: Hashable, accepted: bool) -> None:
        right, total = self._counts.get(bucket, (0, 0))
        self._counts[bucket] = right * self._decay + accepted, total * self._decay + 1

    def prob(self, bucket: Hashable, prior: float) -> float:
        right, total = self._counts.get(bucket, (0, 0))
        return (right + _PRIOR_WEIGHT * prior) / (total + _PRIOR_WEIGHT)

    def decay(self) -> None:
        """Moves every rate towards its prior."""
        decay = self._decay
        self._counts = {bucket: (right * decay, total * decay) for bucket, (right, total) in self._counts.items()}
