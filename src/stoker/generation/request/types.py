"""What a caller asks for, whether through the library or a dialect, and the checks that need no model."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, cast

from msgspec import Meta, Struct

from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.protocol.request import MAX_TOP_LOGPROBS
from stoker.protocol.sampling import SamplerFields
from stoker.sessions.records import ROOT
from stoker.wire.messages import Extras

MAX_CHOICES = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Count = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class Sampling(SamplerFields[None], total=False):
    """How to generate. None means absent, and leaves a field to the model's own default."""

    max_tokens: Count | None
    min_tokens: Count | None
    logit_bias: Mapping[int, Annotated[float, Meta(ge=-100, le=100)]] | None
    seed: int | None
    stop: Stop | Annotated[Sequence[Stop], Meta(max_length=MAX_STOPS)] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None
    thinking_budget: Count | None
    logprobs: bool | None
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None


class ExtraOutputs(TypedDict, total=False):
    """For programs that study or steer a model. The names are the wire's."""

    token_ids_logprob: Sequence[int] | None
    return_hidden_states: bool | None
    custom_logit_processor: str | None
    custom_params: Mapping[str, Any] | None  # for that processor
    data_parallel_rank: Count | None


class Chat(Struct, frozen=True, kw_only=True):
    """A conversation. Messages and tools are in the shape that chat templates read, which is OpenAI's."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # with "required", the one tool that may be called
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: Effort | None = None
    continues: bool = False  # the last message is the assistant's, and the reply goes on from it
    template_variables: dict[str, Any] | None = None


class Raw(Struct, frozen=True):
    """Prompts to continue as they are. Each gets `n` choices."""

    prompts: list[str | list[int]]
    echo: bool = False
    embeds: list[list[float]] | None = None  # the one prompt is these rows, and its ids are only placeholders


class Constraint(Struct, frozen=True):
    """What the reply's content must match: a JSON schema, a regex, one of some strings, or Lark or GBNF text."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any
    param: str  # the field that the caller wrote it in


class SessionRef(Struct, frozen=True, forbid_unknown_fields=True):
    """The place in a stored session that a request goes on from. The request's prompt holds only what is new."""

    id: str
    rid: str | None = None  # None is the newest turn
    offset: Count | None = None  # how many tokens of that turn's prompt and reply to keep; None or 0 keeps all
    replace: bool | None = None  # delete what was built on that turn before


class Request(Struct, frozen=True):
    prompt: Chat | Raw
    sampling: Sampling  # checked, and without None
    constraint: Constraint | None = None
    start_by: float | None = None  # Unix seconds; if it has not started by then, it ends empty, as `length`
    session: SessionRef | None = None
    probing: ExtraOutputs = {}


def check_sampling(given: Mapping[str, Any]) -> Sampling:
    values = {}
    for name, value in given.items():
        if name not in Sampling.__annotations__:
            raise unsupported(name)
        if value is not None:
            values[name] = checked(value, Sampling.__annotations__[name], name)
    if values.get("top_logprobs") and not values.get("logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    return cast(Sampling, values)


def take_extra_outputs(fields: dict[str, Any]) -> ExtraOutputs:
    given = {
        name: checked(fields.pop(name, None), schema, name) for name, schema in ExtraOutputs.__annotations__.items()
    }
    if params := given["custom_params"]:
        if not given["custom_logit_processor"]:
            raise RequestError("custom_params needs a custom_logit_processor to read it", param="custom_params")
        if reserved := params.keys() & Extras.__struct_fields__:
            raise RequestError(f"custom_params cannot have the key {min(reserved)}", param="custom_params")
    return cast(ExtraOutputs, {name: value for name, value in given.items() if value is not None})


def check_raw(prompt: Any, echo: Any, input_embeds: Any = None) -> Raw:
    """`prompt` is a text, a list of token ids, or a list of either."""
    if input_embeds is not None:
        if echo or checked(prompt, Any, "prompt"):
            name = "echo" if echo else "prompt"
            raise RequestError(f"{name} cannot be combined with input_embeds", param=name)
        rows = checked(input_embeds, Annotated[list[list[float]], Meta(min_length=1)], "input_embeds")
        return Raw([[0] * len(rows)], embeds=rows)
    value = checked(prompt, str | list[int | str | list[int]], "prompt")
    if isinstance(value, str) or all(isinstance(item, int) for item in value):
        value = [value]
    elif any(isinstance(item, int) for item in value):
        raise RequestError("Invalid prompt: it mixes token ids with whole prompts", param="prompt")
    return Raw(value, bool(checked(echo, bool | None, "echo")))


def check_session(value: Any) -> SessionRef | None:
    session: SessionRef | None = checked(value, SessionRef | None, "session")
    if session and session.replace and session.rid in (None, ROOT):
        raise RequestError("session.replace needs session.rid, the turn to go on from", param="session.replace")
    return session
