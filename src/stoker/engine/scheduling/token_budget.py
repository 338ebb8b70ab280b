"""How many tokens fit in a step that must end in time."""

from collections.abc import Iterable

_ATTENTION_PARITY = 4096  # about where a token's attention costs as much as its matrices
_SMOOTHING = 0.5
# With fewer tokens than these a step mostly waits for its weights, so on a slow machine it runs over its time.
_FEWEST_SHARED, _FEWEST_ALONE = 16, 64

Run = tuple[int, int]  # a position, and the count of tokens from there


def _work(runs: Iterable[Run]) -> float:
    return sum(count * (1 + (position + count / 2) / _ATTENTION_PARITY) for position, count in runs)


class TokenBudget:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._rate = 0.0  # work per second

    def tokens(self, position: int, planned: list[Run], prefilled: int, *, alone: bool) -> int:
        """How many more, from `position` on, beside the planned runs, of which so many tokens are prefill."""
        affordable = (self._rate * self._seconds - _work(planned)) / _work([(position, 1)])
        return max(int(affordable), (_FEWEST_ALONE if alone else _FEWEST_SHARED) - prefilled)

    def observe(self, runs: list[Run], seconds: float) -> None:
        if seconds > 0 and sum(count for _, count in runs) >= _FEWEST_SHARED:
            rate = _work(runs) / seconds
            self._rate = rate if not self._rate else self._rate + _SMOOTHING * (rate - self._rate)
