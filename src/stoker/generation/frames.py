"""The output types of the library and every dialect: streamed frames, and the reply that aggregates them."""

import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, cast

import msgspec
from msgspec import Struct

from stoker.errors import ParseError
from stoker.protocol.output import Speculation as Speculation
from stoker.request_warnings import RequestWarning

if TYPE_CHECKING:  # `typing.TypeVar` takes a default only from Python 3.13 on.
    from typing_extensions import TypeVar

    Parsed = TypeVar("Parsed", default=Any)
else:
    from typing import TypeVar

    Parsed = TypeVar("Parsed")

FinishReason = Literal["stop", "length", "tool_calls", "aborted"]
_UNFINISHED = {
    "length": "it was cut short by max_tokens or by the end of the context",
    "aborted": "it was cancelled",
    "tool_calls": "it calls a tool instead",
}
_short = reprlib.Repr()
_short.maxstring = 80


# Replies can hold millions of logprobs, deltas and frames. They form no cycles, and a garbage collection over them
# would stall every stream, so they have `gc=False`.
class Logprob(Struct, frozen=True, kw_only=True, gc=False, repr_omit_defaults=True):
    """A token's log-probability, before temperature, bias and penalties."""

    token_id: int
    token: str  # for display; part of a character reads like `bytes:\xf0\x9f`
    data: bytes  # what the token adds to the text; empty for a hidden token
    logprob: float | None  # None for the first token of a prompt
    offset: int  # where the token begins in the choice's text, in characters
    top: list["Logprob"] = []  # the likeliest tokens at this position, best first


class Usage(Struct, frozen=True, kw_only=True):
    """Token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int  # a part of `prompt_tokens`
    completion_tokens: int
    reasoning_tokens: int = 0  # a part of `completion_tokens`


class Fim(Struct, frozen=True, kw_only=True, omit_defaults=True):
    cached: bool  # it came from the result cache, and no model ran
    expired: bool  # it had not started by its deadline
    served_by: str
    omitted_lines: int = 0  # from the start of a long prefix; only `/infill` leaves any out


class TurnId(Struct, frozen=True, kw_only=True):
    """The session (`id`) and the turn (`rid`) that store a reply."""

    id: str
    rid: str


class Timing(Struct, frozen=True, kw_only=True):
    """When a request reached each phase, in Unix seconds. With several choices, the earliest begins a phase."""

    submitted: float
    scheduled: float | None = None  # when it left the queue; an engine reports this only as a choice ends
    first_token: float | None = None
    finished: float | None = None


class PromptProgress(Struct, frozen=True, kw_only=True):
    """How far the prefill has come, in tokens. The fields are those of llama.cpp's `prompt_progress`."""

    total: int
    cache: int
    processed: int  # including `cache`
    time_ms: int  # since the request was submitted


class Segment(Struct, frozen=True, kw_only=True, gc=False):
    """A stretch of a transcript. Times are in seconds. The fields after `token_ids` are those of its whole window."""

    start: float
    end: float
    text: str  # with its leading space, so that the texts of segments can be joined
    token_ids: list[int]  # without timestamps
    window_start: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class AudioProgress(Struct, frozen=True, kw_only=True):
    """How far a transcription has come, in seconds. Once it has finished, both times are the audio's true length."""

    processed: float
    duration: float | None  # Until then, this is what the file's header says, if anything.
    language: str | None  # a code such as "en"; None if none was given and no speech has been found


class ToolCallDelta(Struct, frozen=True, kw_only=True):
    """A call's first delta has its id and whole name. Later deltas only add to the arguments' JSON."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Delta(Struct, frozen=True, kw_only=True, gc=False, repr_omit_defaults=True):
    """New output of one choice, which the model wrote in the order `reasoning`, `text`, `tool_calls`.

    `data` lags the tokens, and `text` lags `data`, while a partial stop string or character is held back.
    """

    index: int
    token_ids: list[int] = []
    data: bytes = b""
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCallDelta] = []
    segments: list[Segment] = []  # of a transcript; `text` has their texts
    logprobs: list[Logprob] = []
    finish_reason: FinishReason | None = None
    stopped_by: str | int | None = None  # the stop string, or the id of the token that ended the choice
    token_ids_logprobs: list[list[float]] = []  # this and the next two come only in the final delta
    hidden_states: list[list[float]] = []
    vector: bytes = b""  # a pooling model's output, as float32


class Frame(Struct, frozen=True, kw_only=True, gc=False, repr_omit_defaults=True):
    """One update of a stream. The first means that the engine accepted the request. Counts are running totals."""

    choices: list[Delta]
    usage: Usage
    speculation: Speculation | None = None
    fim: Fim | None = None
    session: TurnId | None = None
    timing: Timing | None = None
    prompt_progress: PromptProgress | None = None  # only if the request has `return_progress`
    audio: AudioProgress | None = None  # only in a transcription
    warnings: list[RequestWarning] = []  # all so far
    seed: int | None = None
    system_fingerprint: str | None = None  # It becomes None if an engine with another one takes over.
    last: bool = False


class ToolCall(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    arguments: dict[str, Any] | None  # None if `raw_arguments` does not parse
    raw_arguments: str


class Choice(Struct, Generic[Parsed], frozen=True, kw_only=True, dict=True):
    """One generated sequence. A reply has `n` for each prompt."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stopped_by: str | int | None = None
    logprobs: list[Logprob] = []
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    segments: list[Segment] = []
    # A row for each reply token (at least one) and, with `echo`, for each prompt token but the first.
    token_ids_logprobs: list[list[float]] = []
    hidden_states: list[list[float]] = []  # a row for each prompt and reply token but the last
    vector: bytes = b""

    @cached_property
    def parsed(self) -> Parsed:
        """The text as an instance of the `json_schema` class, or else as plain JSON values. Raises ParseError."""
        if reason := _UNFINISHED.get(self.finish_reason):
            raise ParseError(f"The reply cannot be parsed, because {reason}", text=self.text)
        try:
            return cast(Parsed, vars(self).get("_parse", msgspec.json.decode)(self.text))
        except Exception as error:  # A class's own validators may raise anything.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise ParseError(f"The reply cannot be parsed: {reason}", text=self.text) from error

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the class through pickling, which would otherwise keep only the fields."""
        return *super().__reduce__()[:2], vars(self) or None

    def __repr__(self) -> str:
        return f"Choice({_summary(self)})"


class Reply(Struct, Generic[Parsed], frozen=True, kw_only=True):
    """A finished reply. Its properties are shortcuts to the first choice."""

    model: str
    choices: list[Choice[Parsed]]
    usage: Usage
    speculation: Speculation | None = None
    fim: Fim | None = None
    session: TurnId | None = None
    audio: AudioProgress | None = None
    warnings: list[RequestWarning] = []  # empty if the request was served as written
    seed: int | None = None  # Sending it with the same request repeats the reply. Unseeded prompts share none.
    system_fingerprint: str | None = None  # None unless exact engines with one fingerprint computed the whole reply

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

    @property
    def segments(self) -> list[Segment]:
        return self.choices[0].segments

    @property
    def parsed(self) -> Parsed:
        return self.choices[0].parsed

    def __repr__(self) -> str:
        parts = [_summary(choice) for choice in self.choices[:1]]
        parts += [f"choices={len(self.choices)}"] if len(self.choices) != 1 else []
        parts += [f"prompt_tokens={self.usage.prompt_tokens}", f"completion_tokens={self.usage.completion_tokens}"]
        parts += [f"warnings={[warning.code for warning in self.warnings]}"] if self.warnings else []
        return f"Reply({', '.join(parts)})"

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cast(Self, msgspec.json.decode(text, type=cls))


def _summary(choice: Choice) -> str:
    calls = f", tool_calls={_short.repr([call.name for call in choice.tool_calls])}" if choice.tool_calls else ""
    return f"text={_short.repr(choice.text)}{calls}, finish_reason={choice.finish_reason!r}"


def aggregate(model: str, frames: Sequence[Frame], parse: Callable[[str], Any] | None = None) -> Reply:
    """`parse` makes each choice's `parsed`. It is not a field, so that a reply stays plain JSON."""
    by_choice: dict[int, list[Delta]] = {}
    for frame in frames:
        for delta in frame.choices:
            by_choice.setdefault(delta.index, []).append(delta)
    choices = [aggregate_choice(by_choice[index]) for index in sorted(by_choice)]
    for choice in choices if parse else ():
        vars(choice)["_parse"] = parse
    last = frames[-1]
    return Reply(
        model=model,
        choices=choices,
        usage=last.usage,
        speculation=last.speculation,
        fim=last.fim,
        session=last.session,
        audio=last.audio,
        warnings=last.warnings,
        seed=last.seed,
        system_fingerprint=last.system_fingerprint,
    )


def aggregate_choice(deltas: Sequence[Delta]) -> Choice:
    return Choice(
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        finish_reason=deltas[-1].finish_reason or "aborted",
        stopped_by=deltas[-1].stopped_by,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=_aggregate_calls([call for delta in deltas for call in delta.tool_calls]),
        segments=[segment for delta in deltas for segment in delta.segments],
        token_ids_logprobs=deltas[-1].token_ids_logprobs,
        hidden_states=deltas[-1].hidden_states,
        vector=deltas[-1].vector,
    )


def _aggregate_calls(deltas: Sequence[ToolCallDelta]) -> list[ToolCall]:
    by_call: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        by_call.setdefault(delta.index, []).append(delta)
    calls = []
    for parts in by_call.values():
        raw = "".join(part.arguments for part in parts)
        arguments = None
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(raw, type=dict)
        calls.append(ToolCall(id=parts[0].id or "", name=parts[0].name or "", arguments=arguments, raw_arguments=raw))
    return calls
