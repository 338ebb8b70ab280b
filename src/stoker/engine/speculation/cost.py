"""Measures what drafts cost. Every cost is a fraction of a step without drafts."""

_DECAY = 0.98
_PRIOR_WEIGHT = 6
_PRIOR_PASS_COST = 0.05


class _Average:
    """A moving average that decays to its prior without new data, so one bad step cannot end drafting for good."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._sum = self._weight = 0.0

    @property
    def value(self) -> float:
        return max((self._sum + _PRIOR_WEIGHT * self._prior) / (self._weight + _PRIOR_WEIGHT), self._prior / 8)

    def decay(self) -> None:
        self._sum *= _DECAY
        self._weight *= _DECAY

    def add(self, sample: float, weight: float) -> None:
        # A stall says nothing about drafts, so the effect of one sample is limited.
        self._sum += weight * min(max(sample, -self.value), 4 * self.value)
        self._weight += weight


class DraftCost:
    """The costs at one batch size."""

    def __init__(self, batch_size: int) -> None:
        self._token = _Average(1 / (batch_size + 12))  # Reading the weights costs about as much as 12 tokens.
        self._pass = _Average(_PRIOR_PASS_COST)

    @property
    def per_token(self) -> float:
        """The cost of verifying one more token."""
        return self._token.value

    @property
    def per_pass(self) -> float:
        """The cost of a drafter's forward pass, which adds a token to each of several drafts."""
        return self._pass.value

    def observe_steps(self, before: tuple[int, float], after: tuple[int, float]) -> None:
        """Takes two consecutive steps of the same sequences, each as (tokens drafted, seconds).

        Step times drift with context length and with the machine's load, so only such differences are comparable.
        """
        (fewer, short), (more, long) = sorted([before, after])
        self._token.decay()
        if extra := more - fewer:
            self._token.add((long - short) / self._plain_seconds(fewer, short) / extra, weight=min(extra, 8))

    def observe_passes(self, pass_seconds: list[float], step: tuple[int, float]) -> None:
        """Takes the durations of the passes that drafted for this step."""
        self._pass.decay()
        for seconds in pass_seconds:
            self._pass.add(seconds / self._plain_seconds(*step), weight=1)

    def _plain_seconds(self, drafted: int, seconds: float) -> float:
        return seconds / (1 + self.per_token * drafted)
