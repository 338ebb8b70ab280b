"""Measures how often predictions of each kind have been right."""

from collections.abc import Hashable

_PRIOR_WEIGHT = 4


class HitRates:
    """A bucket's rate averages over about `window` of its recent outcomes."""

    def __init__(self, window: int) -> None:
        self._decay = 1 - 1 / window
        self._counts: dict[Hashable, tuple[float, float]] = {}  # hits and trials

    def add(self, bucket: Hashable, hit: bool) -> None:
        hits, trials = self._counts.get(bucket, (0, 0))
        self._counts[bucket] = hits * self._decay + hit, trials * self._decay + 1

    def prob(self, bucket: Hashable, prior: float) -> float:
        hits, trials = self._counts.get(bucket, (0, 0))
        return (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)

    def decay(self) -> None:
        """Moves every rate towards its prior."""
        decay = self._decay
        self._counts = {bucket: (hits * decay, trials * decay) for bucket, (hits, trials) in self._counts.items()}
