"""What an engine answers to a request."""

from itertools import zip_longest
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from stoker.errors import RequestError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

EngineFinishReason = Literal["stop", "length", "abort"]


class TokenScore(NamedTuple):
    """The first scored token of a prompt has None for its logprob, and for its alternatives if any were requested."""

    token_id: int
    logprob: float | None
    top_ids: list[int] | None
    top_logprobs: list[float] | None


class Failure(NamedTuple):
    """Why a request was aborted. A refusal is the request's own fault, and `param` names the field."""

    message: str
    kind: Literal["refusal", "numerical", "other"] = "other"
    param: str | None = None
    code: str | None = None

    @classmethod
    def refusal(cls, error: RequestError) -> "Failure":
        return cls(str(error), "refusal", error.param, error.code)


class Speculation(Struct, frozen=True, kw_only=True):
    """Counts the draft tokens of a reply. A round is one step that verified a draft."""

    drafted: int
    accepted: int
    rounds: int
    accepted_by_depth: list[int]  # Entry i counts the rounds that accepted exactly i + 1 tokens.

    def __add__(self, other: "Speculation") -> "Speculation":
        depths = zip_longest(self.accepted_by_depth, other.accepted_by_depth, fillvalue=0)
        return Speculation(
            drafted=self.drafted + other.drafted,
            accepted=self.accepted + other.accepted,
            rounds=self.rounds + other.rounds,
            accepted_by_depth=[ours + theirs for ours, theirs in depths],
        )


class EngineOutput(Struct, kw_only=True, gc=False):
    """What is new about one request. The first output says that it was accepted, unless that is a refusal."""

    rid: str
    token_ids: list[int] = []
    scores: list[TokenScore] = []
    prompt_scores: list[TokenScore] = []
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    verify_rounds: int = 0
    processed_tokens: int = 0  # Only a progress report has this: the input tokens that are cached or computed so far.
    fingerprint: str | None = None  # The frontend sets this to its engine's, or to "" if that engine is not exact.

    # Only a request's final output has the fields below.
    finish_reason: EngineFinishReason | None = None
    matched: int | str | None = None  # the stop token or stop string
    stop_unexplained: bool = False  # A foreign engine did not say why it stopped.
    expired: bool = False
    failure: Failure | None = None
    speculation: Speculation | None = None
    prefill_seconds: float | None = None  # from leaving the queue to the first token, or to the end if there is none
    token_ids_logprobs: "NDArray[np.float32] | None" = None
    hidden_states: "NDArray[np.float32] | None" = None
    vector: "NDArray[np.float32] | None" = None


def aborted(rid: str, failure: Failure | str) -> EngineOutput:
    failure = Failure(failure) if isinstance(failure, str) else failure
    return EngineOutput(rid=rid, finish_reason="abort", failure=failure)
