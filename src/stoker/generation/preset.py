"""A preset: a name for a model, with a system prompt and sampling defaults."""

from typing import Any

from msgspec import Struct

from stoker.protocol.sampling import SAMPLER_FIELDS

REQUEST_FIELDS = ("max_tokens", "seed", "stop")  # The sampler does not read these, so they are set in the request.
PRESET_FIELDS = (*SAMPLER_FIELDS, *REQUEST_FIELDS)


class Preset(Struct, frozen=True):
    name: str
    base: str  # The id of a model or an adapter, and never that of another preset.
    system: str = ""  # For a conversation that begins with no system message. If it is empty, the base's applies.
    sampling: dict[str, Any] = {}  # Any of `PRESET_FIELDS`.
    modified: float = 0  # Unix time.
