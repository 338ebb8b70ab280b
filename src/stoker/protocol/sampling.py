"""The one declaration of each field that the sampler reads: its name, type, range and default.

The library's keywords, the dialects, the OpenAPI document, the config file and the wire all derive from it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, NamedTuple, Never, TypedDict, TypeVar, get_args

from msgspec import Meta

# A caller may give None for a field, which leaves it at its default. The sampler never sees None.
Unset = TypeVar("Unset", bound=Literal[None])
_Window = Meta(ge=-1, lt=2**31)  # -1 takes all the tokens.
_Word = Annotated[str, Meta(min_length=1, max_length=128)]
_Breaker = Annotated[str, Meta(max_length=128)]


class Default(NamedTuple):
    """The value that applies if neither the request, the config file nor the model's files give one."""

    value: Any


class SamplerFields(TypedDict, Generic[Unset], total=False):
    temperature: Annotated[float, Meta(ge=0, le=1e6), Default(1.0)] | Unset
    top_k: Annotated[int, Meta(ge=-1), Default(-1)] | Unset
    top_p: Annotated[float, Meta(ge=0, le=1), Default(1.0)] | Unset
    min_p: Annotated[float, Meta(ge=0, le=1), Default(0.0)] | Unset
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2), Default(0.0)] | Unset
    presence_penalty: Annotated[float, Meta(ge=-2, le=2), Default(0.0)] | Unset
    repetition_penalty: Annotated[float, Meta(gt=0, le=2), Default(1.0)] | Unset
    repeat_last_n: Annotated[int, _Window, Default(-1)] | Unset
    dry_multiplier: Annotated[float, Meta(ge=0, le=1e6), Default(0.0)] | Unset
    dry_base: Annotated[float, Meta(ge=1, le=1e6), Default(1.75)] | Unset
    dry_allowed_length: Annotated[int, Meta(ge=0, lt=2**31), Default(2)] | Unset
    dry_penalty_last_n: Annotated[int, _Window, Default(-1)] | Unset
    dry_sequence_breakers: Annotated[Sequence[_Breaker], Meta(max_length=64), Default(("\n", ":", '"', "*"))] | Unset
    bad_words: Annotated[Sequence[_Word], Meta(max_length=1024), Default(())] | Unset
    top_n_sigma: Annotated[float, Meta(ge=-1, le=1e6), Default(-1.0)] | Unset
    tfs_z: Annotated[float, Meta(ge=0, le=1), Default(1.0)] | Unset
    typical_p: Annotated[float, Meta(ge=0, le=1), Default(1.0)] | Unset
    xtc_probability: Annotated[float, Meta(ge=0, le=1), Default(0.0)] | Unset
    xtc_threshold: Annotated[float, Meta(ge=0, le=1), Default(0.1)] | Unset
    dynatemp_range: Annotated[float, Meta(ge=0, le=1e6), Default(0.0)] | Unset
    dynatemp_exponent: Annotated[float, Meta(ge=0, le=1e6), Default(1.0)] | Unset


SamplerParams = SamplerFields[Never]
# Each field's type, with its range.
SAMPLER_FIELDS: dict[str, Any] = {name: get_args(hint)[0] for name, hint in SamplerFields.__annotations__.items()}
SAMPLER_DEFAULTS: dict[str, Any] = {name: get_args(hint)[-1].value for name, hint in SAMPLER_FIELDS.items()}

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# Each of these fields has an effect only if one of the listed fields is set.
TUNING_FIELDS: dict[str, tuple[str, ...]] = {
    "repeat_last_n": PENALTIES,
    **dict.fromkeys(
        ("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"), ("dry_multiplier",)
    ),
    "xtc_threshold": ("xtc_probability",),
    "dynatemp_exponent": ("dynatemp_range",),
}


def any_set(params: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Returns whether any of the fields is given, and differs from its default."""
    values = ((params.get(name), SAMPLER_DEFAULTS[name]) for name in names)
    return any((tuple(value) if type(value) is list else value) not in (None, default) for value, default in values)
