"""Turns a step's time budget into a number of prefill tokens, from the measured speed of earlier steps."""

from collections.abc import Iterable

_ATTENTION_PARITY = 4096  # Near this position, a token's attention costs as much as its matrix products.
_SMOOTHING = 0.5
# A smaller step mostly waits for the weights. So a step gets at least these, even if it then exceeds its time.
_MIN_SHARED = 16
_MIN_ALONE = 64
# A lone prompt delays only a request that arrives meanwhile. So it gets full speed, unless it has background priority
# or a step would be too long.
_FULL_SPEED_TOKENS = 256
_MAX_SECONDS_ALONE = 2.0

Chunk = tuple[int, int]  # the first position, and the number of tokens


def _work(chunks: Iterable[Chunk]) -> float:
    return sum(count * (1 + (position + count / 2) / _ATTENTION_PARITY) for position, count in chunks)


class TokenBudget:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._rate = 0.0  # work per second

    def tokens(
        self, position: int, scheduled: list[Chunk], prefilled: int, *, alone: bool, background: bool = False
    ) -> int:
        """Returns how many prefill tokens from `position` on still fit. `prefilled` counts those already scheduled."""
        per_token = _work([(position, 1)])
        least = _MIN_ALONE if alone else _MIN_SHARED
        if alone and not background:
            least = max(least, min(_FULL_SPEED_TOKENS, int(self._rate * _MAX_SECONDS_ALONE / per_token)))
        return max(int((self._rate * self._seconds - _work(scheduled)) / per_token), least - prefilled)

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        if seconds > 0 and sum(count for _, count in chunks) >= _MIN_SHARED:
            rate = _work(chunks) / seconds
            self._rate = rate if not self._rate else self._rate + _SMOOTHING * (rate - self._rate)
