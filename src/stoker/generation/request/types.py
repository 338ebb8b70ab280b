"""The request that the library and every dialect build."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.protocol.request import DEFAULT_PRIORITY, MAX_TOP_LOGPROBS, PRIORITIES, Priority
from stoker.protocol.sampling import TUNING_FIELDS, SamplerFields, any_set
from stoker.request_warnings import warn_ignored
from stoker.wire.requests import RESERVED_PARAMS

MAX_CHOICES = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
GRAMMAR_KEY = "lark_grammar"  # In a strict function, this grammar replaces the schema of its only parameter.
_TOKEN_LIMITS = ("max_tokens", "thinking_budget")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Truncation = Literal["auto", "disabled"]
Count = Annotated[int, Meta(ge=0)]
TokenLimit = Annotated[int, Meta(ge=-1)]  # -1 is no limit
CacheSalt = Annotated[str, Meta(max_length=1024)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class Sampling(SamplerFields[None], total=False):
    """The sampling keywords. None leaves a field at the model's default."""

    max_tokens: TokenLimit | None
    min_tokens: Count | None
    logit_bias: Mapping[int, Annotated[float, Meta(ge=-100, le=100)]] | None
    seed: int | None
    stop: Stop | Annotated[Sequence[Stop], Meta(max_length=MAX_STOPS)] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None
    thinking_budget: TokenLimit | None
    logprobs: bool | None
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None


class ExtraOutputs(TypedDict, total=False):
    """Keywords for programs that inspect or steer a model, named as in TokenSpeed."""

    token_ids_logprob: Sequence[int] | None
    return_hidden_states: bool | None
    custom_logit_processor: str | None
    custom_params: Mapping[str, Any] | None  # for that processor
    data_parallel_rank: Count | None


class Chat(Struct, frozen=True, kw_only=True):
    """A conversation. Messages and tools are in OpenAI's shape, which chat templates read."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # with "required", the one tool that may be called
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: Effort | None = None
    continues: bool = False  # the reply continues the final assistant message
    template_variables: dict[str, Any] | None = None
    date: str | None = None  # for the template, in ISO 8601; None leaves it to the model's settings, or to the clock
    deferred_tools: list[str] = []  # these can be called, but the template does not list them; a message defines them
    truncation: Truncation | None = None  # None leaves it to the model's settings


class Raw(Struct, frozen=True):
    """Prompts without a chat template. Each gets `n` choices."""

    prompts: list[str | list[int]]
    echo: bool = False
    embeds: list[list[float]] | None = None  # input embeddings; the one prompt's ids are then placeholders
    logprob_start: int = 0  # with `echo`, the position of the prompt's first logprob entry; -1 gives it none


class Constraint(Struct, frozen=True):
    """What the reply's content must match: a JSON schema, a regex, one of some strings, or Lark or GBNF text."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any
    param: str  # the request field to name in errors
    strict: bool = False  # a schema that cannot be enforced in full is refused, instead of served with a warning


class Request(Struct, frozen=True, kw_only=True):
    prompt: Chat | Raw
    sampling: Sampling  # already checked, so no value is None
    route_defaults: Sampling = {}  # for the fields that neither `sampling` nor a preset gives
    priority: Priority
    cache_salt: str  # only requests with equal salts share cached prefixes
    adapter: str | None = None  # None leaves it to the pipeline
    constraint: Constraint | None = None
    start_by: float | None = None  # Unix time; a request that has not started by then ends empty, as `length`
    extra_outputs: ExtraOutputs = {}
    return_progress: bool = False


class SchedulingOptions(NamedTuple):
    """The priority, cache salt and adapter that a caller gave. Every kind of request takes them."""

    priority: Priority | None
    cache_salt: str
    adapter: str | None = None

    def request(self, prompt: Chat | Raw, sampling: Sampling, **fields: Any) -> Request:
        priority = resolve_priority(self.priority)
        return Request(
            prompt=prompt,
            sampling=sampling,
            priority=priority,
            cache_salt=self.cache_salt,
            adapter=self.adapter,
            **fields,
        )


def resolve_priority(given: Priority | None, *, infill: bool = False) -> Priority:
    return given or ("completion" if infill else DEFAULT_PRIORITY)


def check_scheduling(priority: Any, cache_salt: Any, priority_param: str = "priority") -> SchedulingOptions:
    if priority is not None and priority not in PRIORITIES:
        raise RequestError(f"{priority_param} must be one of {', '.join(PRIORITIES)}", param=priority_param)
    return SchedulingOptions(priority, checked(cache_salt, CacheSalt | None, "cache_salt") or "")


def take_scheduling(keywords: dict[str, Any]) -> SchedulingOptions:
    scheduling = check_scheduling(keywords.pop("priority", None), keywords.pop("cache_salt", None))
    return scheduling._replace(adapter=checked(keywords.pop("adapter", None), str | None, "adapter"))


def check_sampling(given: Mapping[str, Any]) -> Sampling:
    values = {}
    for name, value in given.items():
        if name not in Sampling.__annotations__:
            raise unsupported(name)
        if name == "dry_sequence_breakers" and isinstance(value, str):  # SillyTavern sends the list as JSON text.
            with suppress(msgspec.DecodeError):
                value = msgspec.json.decode(value, type=Sampling.__annotations__[name])
        try:
            if value is not None:
                values[name] = checked(value, Sampling.__annotations__[name], name)
        except RequestError:
            if name not in TUNING_FIELDS or any_set(given, TUNING_FIELDS[name]):
                raise
            warn_ignored(name, f"its value is invalid, and the request sets no {' or '.join(TUNING_FIELDS[name])}")
    values = {name: value for name, value in values.items() if not (name in _TOKEN_LIMITS and value == -1)}
    if values.get("top_logprobs") and not values.get("logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
    return cast(Sampling, values)


def with_seed(request: Request) -> Request:
    """Gives the request a random seed unless it has one. JavaScript's numbers hold 53 bits exactly."""
    return replace(request, sampling={"seed": secrets.randbits(53), **request.sampling})


def take_extra_outputs(fields: dict[str, Any]) -> ExtraOutputs:
    schemas = ExtraOutputs.__annotations__
    given = {name: checked(fields.pop(name, None), schema, name) for name, schema in schemas.items()}
    if params := given["custom_params"]:
        if not given["custom_logit_processor"]:
            raise RequestError("custom_params needs a custom_logit_processor to read it", param="custom_params")
        if reserved := params.keys() & RESERVED_PARAMS:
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
