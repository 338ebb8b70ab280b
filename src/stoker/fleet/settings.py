"""The application's arguments. `serve run` passes strings, and a config file typed values."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from stoker.errors import RequestError
from stoker.options import ChatDefaults, EngineOptions, Positive, chat_defaults, engine_options, parse_api_key

_MAX_QUEUE = 256
_LISTS = ("allow_host", "allow_origin", "providers", "logit_processors")
_ENGINE_OPTIONS = frozenset(EngineOptions.__struct_fields__) - {"engines", "listen"}


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str
    replicas: Positive = 1
    max_replicas: Positive | None = None
    api_key: str | None = None
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    chat_template: str | None = None
    chat_defaults: ChatDefaults = ChatDefaults()
    options: EngineOptions = EngineOptions()


def read_settings(args: Mapping[str, Any]) -> Settings:
    given = {"max_queue": _MAX_QUEUE, "api_key": os.environ.get("STOKER_API_KEY"), **args}
    for name, value in given.items():
        if isinstance(value, str) and name in _LISTS:
            given[name] = value.split(",")
        elif isinstance(value, str) and name in _ENGINE_OPTIONS and value.isdecimal():
            given[name] = int(value)
        elif isinstance(value, str) and name in ("model", "chat_template") and value and os.path.exists(value):  # noqa: PTH110
            given[name] = str(Path(value).absolute())  # a replica has another working directory
    options = engine_options(**{name: given.pop(name) for name in _ENGINE_OPTIONS & given.keys()})
    given["chat_defaults"] = chat_defaults(given.pop("chat_template_kwargs", None), given.pop("overflow", None))
    try:
        settings = msgspec.structs.replace(msgspec.convert(given, Settings, strict=False), options=options)
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid arguments: {error}") from None
    if (settings.max_replicas or settings.replicas) < settings.replicas:
        raise RequestError("max_replicas must not be less than replicas", param="max_replicas")
    if settings.api_key is None:
        return settings
    key = parse_api_key(settings.api_key, "api_key" if "api_key" in args else "STOKER_API_KEY")
    return msgspec.structs.replace(settings, api_key=key)
