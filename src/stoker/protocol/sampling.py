"""The one declaration of each field that the sampler reads: its name, type, range and default.

The library's keywords, the dialects, the OpenAPI document, the config file and the wire all derive from it.
"""

from typing import Annotated, Any, Generic, Literal, NamedTuple, Never, TypedDict, TypeVar, get_args

from msgspec import Meta

# A caller may give None for a field, which leaves it at its default. The sampler never sees None.
Unset = TypeVar("Unset", bound=Literal[None])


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


SamplerParams = SamplerFields[Never]
# Each field's type, with its range.
SAMPLER_FIELDS: dict[str, Any] = {name: get_args(hint)[0] for name, hint in SamplerFields.__annotations__.items()}
SAMPLER_DEFAULTS: dict[str, Any] = {name: get_args(hint)[-1].value for name, hint in SAMPLER_FIELDS.items()}
