"""Sends what the choices of one request have in common only once on each connection."""

from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from stoker.checks import require
from stoker.protocol.request import EngineRequest, GenerationRequest

RepeatableField = Literal[
    "prompt_ids", "images", "input_embeds", "logit_bias", "custom_params", "grammar", "stop_token_ids", "logprobs",
    "sampler",
]  # fmt: skip
_BLANK = GenerationRequest(rid="", prompt_ids=[])


class Repeated(Struct, frozen=True):
    """These fields are left out of a message, and have the values of the request before it, whose id is `rid`."""

    rid: str
    fields: list[RepeatableField]


class PreviousChoice:
    """Each end of a connection has one. It keeps the last request only if that announced more choices."""

    def __init__(self) -> None:
        self._previous: GenerationRequest | None = None

    def strip(self, request: EngineRequest) -> tuple[EngineRequest, Repeated | None]:
        """Returns the request without the fields that it shares with the previous one."""
        previous = self._previous
        self._keep(request)
        if previous is None or not isinstance(request, GenerationRequest):
            return request, None
        fields = [name for name in get_args(RepeatableField) if getattr(request, name) is getattr(previous, name)]
        if request.images and not {"images", "prompt_ids"} <= set(fields):  # Each is encoded in terms of the other.
            fields = [name for name in fields if name not in ("images", "prompt_ids")]
        # Only lists are worth leaving out. An older engine, which cannot restore `sampler`, never gets one.
        if not any(isinstance(value, list) for value in request.sampler.values()):
            fields = [name for name in fields if name != "sampler"]
        if not (fields := [name for name in fields if getattr(request, name)]):
            return request, None
        return replace(request, **_values(_BLANK, fields)), Repeated(previous.rid, fields)

    def restore(self, request: GenerationRequest, repeated: Repeated | None) -> GenerationRequest:
        """Undoes `strip`, or raises RequestError."""
        if repeated:
            known = self._previous and self._previous.rid == repeated.rid
            require(known, "custom_params.repeated_fields", "must name the previous request, which had more_choices")
            request = replace(request, **_values(self._previous, repeated.fields))
        self._keep(request)
        return request

    def _keep(self, request: EngineRequest) -> None:
        self._previous = request if isinstance(request, GenerationRequest) and request.more_choices else None


def _values(request: GenerationRequest | None, fields: list[RepeatableField]) -> dict[str, Any]:
    return {name: getattr(request, name) for name in fields}
