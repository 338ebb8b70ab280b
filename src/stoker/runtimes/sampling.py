"""What the engine asks of a runtime's sampler, as plain data. docs/numerics.md defines the results.

csrc/bindings/sampling.cpp reads these tuples by position.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.protocol.sampling import SamplerParams

Logits = NDArray[np.float32]
Ids = NDArray[np.int32]
Bitmask = NDArray[np.uint8]  # Token t has the bit t % 8 of the byte t // 8.

NOT_FINITE = -1  # This takes the place of a sample's token if a logit is NaN, or the best one is infinite.


class Draw(NamedTuple):
    """How to choose a token. Ids beyond the logits are ignored, because a draft model may have fewer."""

    logits: Logits  # a row of the last step's, or what a logit processor made of it
    params: SamplerParams  # with every field
    seed: int
    position: int  # that of the new token
    history: Ids | None = None  # the earlier tokens, for the penalties and DRY
    output_length: int = 0  # This many of the last in `history` are output.
    bias_ids: Ids | None = None
    bias_values: Logits | None = None
    banned: Ids | None = None  # The ban is ignored if it would leave no token.
    allowed: Bitmask | None = None
    breakers: Bitmask | None = None  # the tokens that contain one of DRY's sequence breakers
    since_breaker: int = 0  # This many of the last in `history` follow the last sequence breaker.
    # Unless this is 0, the tokens from here on are a speech model's timestamps. One of them is drawn if together they
    # are more likely than any other token. The drawn token's logprob then also counts only the tokens that remained.
    first_timestamp: int = 0


class Scoring(NamedTuple):
    """Which logprobs to compute."""

    logits: Logits
    token: int = 0  # A drawn token takes its place.
    top: int = 0
    ids: Ids | None = None


class SampleRequest(NamedTuple):
    draw: Draw | None = None
    scoring: Scoring | None = None


class Sample(NamedTuple):
    token: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    id_logprobs: list[float]
