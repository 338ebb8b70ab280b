"""Turns a drafter's confidence, which is its own probability of a token, into a probability of acceptance."""

from stoker.engine.speculation.acceptance import AcceptanceRates

_CONFIDENCE_BUCKETS = 8
_LAST_DEPTH = 2  # Deeper tokens share this depth's acceptance rates.
_WINDOW = 100
_PRIOR_PROB = 0.6


def _buckets(depth: int, confidence: float) -> tuple[int, int]:
    return min(depth, _LAST_DEPTH), min(int(confidence * _CONFIDENCE_BUCKETS), _CONFIDENCE_BUCKETS - 1)


class Calibration:
    """A token's depth in its draft counts too, because an MTP head gets worse as it reads its own output."""

    def __init__(self) -> None:
        self._by_depth = AcceptanceRates(_WINDOW)
        self._by_confidence = AcceptanceRates(_WINDOW)
        self._by_both = AcceptanceRates(_WINDOW)

    def prob(self, depth: int, confidence: float) -> float:
        depth_bucket, confidence_bucket = _buckets(depth, confidence)
        prior = self._by_confidence.prob(confidence_bucket, confidence)
        return self._by_both.prob((depth_bucket, confidence_bucket), prior)

    def expected_prob(self, depth: int) -> float:
        """This is for a token that is not drafted yet. An untried depth is expected to do as well as the one before."""
        prob = _PRIOR_PROB
        for bucket in range(min(depth, _LAST_DEPTH) + 1):
            prob = self._by_depth.prob(bucket, prob)
        return prob

    def add(self, depth: int, confidence: float, accepted: bool) -> None:
        depth_bucket, confidence_bucket = _buckets(depth, confidence)
        self._by_depth.add(depth_bucket, accepted)
        self._by_confidence.add(confidence_bucket, accepted)
        self._by_both.add((depth_bucket, confidence_bucket), accepted)

    def decay(self) -> None:
        """Moves `expected_prob` towards its prior, so that drafting is tried again after it has stopped."""
        self._by_depth.decay()
