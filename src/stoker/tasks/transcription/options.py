"""The options of a transcription, which the library and the routes share."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict, cast

from msgspec import Meta

from stoker.checks import checked, require_known


class TranscriptionOptions(TypedDict, total=False):
    """None leaves an option at its default."""

    language: Annotated[str, Meta(max_length=64)] | None  # By default, it is detected.
    translate: bool | None  # into English
    prompt: str | None  # text whose spelling and style the transcript follows
    temperature: Annotated[float, Meta(ge=0, le=1)] | None  # of the first attempt at each window; the default is 0
    seed: int | None


def check_options(given: Mapping[str, Any]) -> TranscriptionOptions:
    """Runs the checks that need no model. No value of the result is None."""
    schemas = TranscriptionOptions.__annotations__
    require_known(given, schemas)
    values = {name: checked(value, schemas[name], name) for name, value in given.items() if value is not None}
    return cast(TranscriptionOptions, values)
