"""What comes back, in no protocol's terms: a stream of frames, and the reply that is their fold."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "aborted"]


class Logprob(Struct, frozen=True, kw_only=True):
    """The model's own log-probability of a token: before temperature, bias and penalties."""

    token_id: int
    token: str  # for display; part of a character reads like `bytes:\xf0\x9f`
    data: bytes  # what the token adds to the text; nothing, for a hidden one
    logprob: float | None  # None for the first token of a prompt
    offset: int  # where the token begins in the choice's text, in characters
    top: list["Logprob"] = []  # the likeliest tokens at this position, best first


class Usage(Struct, frozen=True, kw_only=True):
    """A prompt counts once, however many choices it has. `cached_tokens` is a part of `prompt_tokens`."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # a part of `completion_tokens`


class Speculation(Struct, frozen=True, kw_only=True):
    drafted: int
    accepted: int
    rounds: int
    accepted_by_depth: list[int]  # entry i counts the rounds that accepted exactly i + 1 tokens

    def __add__(self, other: "Speculation") -> "Speculation":
        depths = zip_longest(self.accepted_by_depth, other.accepted_by_depth, fillvalue=0)
        return Speculation(
            drafted=self.drafted + other.drafted,
            accepted=self.accepted + other.accepted,
            rounds=self.rounds + other.rounds,
            accepted_by_depth=[ours + theirs for ours, theirs in depths],
        )


class Fim(Struct, frozen=True, kw_only=True):
    cached: bool  # it came from the result cache, and no model ran
    expired: bool  # it had not started by its deadline
    served_by: str


class TurnId(Struct, frozen=True, kw_only=True):
    """Where a reply is stored: the session, and the turn within it."""

    id: str
    rid: str


class ToolCallDelta(Struct, frozen=True, kw_only=True):
    """A call's first delta has its id and its whole name. The later ones have only more of its arguments' JSON."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Delta(Struct, frozen=True, kw_only=True):
    """What is new in one choice. Bytes can trail their tokens, and text its bytes, while something is held back.

    Its reasoning was written before its text, and its text before its calls.
    """

    index: int
    token_ids: list[int] = []
    data: bytes = b""
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCallDelta] = []
    logprobs: list[Logprob] = []
    finish_reason: FinishReason | None = None
    stopped_by: str | int | None = None  # the stop string, or the id of the token that ended the choice
    token_ids_logprobs: list[list[float]] = []  # these two come whole, with the finish reason
    hidden_states: list[list[float]] = []
    vector: bytes = b""  # what a model that pools gives, as float32


class Frame(Struct, frozen=True, kw_only=True):
    """The first frame says that the engine has accepted the request. Counts are running totals."""

    choices: list[Delta]
    usage: Usage
    speculation: Speculation | None = None
    fim: Fim | None = None
    session: TurnId | None = None
    last: bool = False


class ToolCall(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    arguments: dict[str, Any] | None  # None if `raw_arguments` does not parse
    raw_arguments: str


class Choice(Struct, frozen=True, kw_only=True):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stopped_by: str | int | None = None
    logprobs: list[Logprob] = []
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    # A row for each token of the reply, and with `echo` of the prompt after its first. At least that of the next token.
    token_ids_logprobs: list[list[float]] = []
    hidden_states: list[list[float]] = []  # a row for each token of the prompt, and of the reply but its last
    vector: bytes = b""


class Reply(Struct, frozen=True, kw_only=True):
    """A whole answer. Its properties are those of the first choice."""

    model: str
    choices: list[Choice]
    usage: Usage
    speculation: Speculation | None = None
    fim: Fim | None = None
    session: TurnId | None = None

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def logprobs(self) -> list[Logprob]:
        return self.choices[0].logprobs

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return msgspec.json.decode(text, type=cls)


def aggregate(model: str, frames: Sequence[Frame]) -> Reply:
    by_choice: dict[int, list[Delta]] = {}
    for frame in frames:
        for delta in frame.choices:
            by_choice.setdefault(delta.index, []).append(delta)
    choices = [_fold_choice(by_choice[index]) for index in sorted(by_choice)]
    last = frames[-1]
    return Reply(
        model=model, choices=choices, usage=last.usage, speculation=last.speculation, fim=last.fim, session=last.session
    )


def _fold_choice(deltas: Sequence[Delta]) -> Choice:
    return Choice(
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        finish_reason=deltas[-1].finish_reason or "aborted",
        stopped_by=deltas[-1].stopped_by,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=_fold_calls([call for delta in deltas for call in delta.tool_calls]),
        token_ids_logprobs=deltas[-1].token_ids_logprobs,
        hidden_states=deltas[-1].hidden_states,
        vector=deltas[-1].vector,
    )


def _fold_calls(deltas: Sequence[ToolCallDelta]) -> list[ToolCall]:
    by_call: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        by_call.setdefault(delta.index, []).append(delta)
    calls = []
    for parts in by_call.values():
        raw, arguments = "".join(part.arguments for part in parts), None
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(raw, type=dict)
        calls.append(ToolCall(id=parts[0].id or "", name=parts[0].name or "", arguments=arguments, raw_arguments=raw))
    return calls
