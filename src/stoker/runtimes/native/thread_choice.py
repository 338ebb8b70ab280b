"""Chooses by measurement whether a small step also runs on the efficiency cores.

A decode step has many short jobs, and each waits for its slowest task, so slow cores can cost more than they add. But a
few performance cores cannot use all the memory's bandwidth. Which effect wins depends on the processor and the model.
"""

from collections import Counter, defaultdict
from statistics import median

_MAX_TOKENS = 32  # A larger step is limited by arithmetic, so every core helps.
_TRIALS = 8  # of each choice
_PERIOD = 2048  # The trials are repeated after this many steps, since contexts grow and processors warm up.


class ThreadChoice:
    """Each size of step has its own trials. They alternate between the choices, so that both get similar steps."""

    def __init__(self, all_threads: int, performance_threads: int) -> None:
        self._choices = all_threads, performance_threads
        self._steps: Counter[int] = Counter()
        self._seconds: dict[int, list[float]] = defaultdict(list)
        self._best: dict[int, int] = {}

    def threads(self, tokens: int) -> int:
        if tokens > _MAX_TOKENS:
            return self._choices[0]
        return self._best.get(tokens) or self._choices[self._steps[tokens] % 2]

    def observe(self, tokens: int, seconds: float) -> None:
        """Records the duration of a step that ran on `threads(tokens)` threads."""
        if tokens > _MAX_TOKENS:
            return
        self._steps[tokens] += 1
        if tokens not in self._best:
            trials = self._seconds[tokens]
            trials.append(seconds)
            if len(trials) == 2 * _TRIALS:
                self._best[tokens] = self._choices[median(trials[1::2]) < median(trials[::2])]
        elif self._steps[tokens] == _PERIOD:
            del self._steps[tokens], self._seconds[tokens], self._best[tokens]
