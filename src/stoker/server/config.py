"""Reads the `--config` file, which has a TOML table for each model and each API key."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta
from msgspec.structs import asdict

from stoker.api.body import select
from stoker.api.keep_alive import parse_keep_alive
from stoker.checks import checked, require
from stoker.errors import RequestError, StokerError
from stoker.options import ChatDefaults, EngineOptions, chat_defaults, engine_options, parse_api_key
from stoker.protocol.request import PRIORITIES
from stoker.protocol.sampling import SAMPLER_FIELDS
from stoker.server.keys import Key

T = TypeVar("T")

_OPTIONS = tuple(name for name in EngineOptions.__struct_fields__ if name != "listen")
_CHAT_DEFAULTS = ChatDefaults.__struct_fields__
_MODEL_SETTINGS = ("model", "aliases", "chat_template", "keep_alive", "sampling", *_CHAT_DEFAULTS, *_OPTIONS)
_Limit = Annotated[int, Meta(ge=1)]
_KEY_SETTINGS = {
    "key": str,
    "key_env": str,
    "admin": bool,
    "max_priority": str,
    "max_running": _Limit,
    "tokens_per_minute": _Limit,
    "share_cache": bool,
}


class ModelConfig(NamedTuple):
    name: str
    location: str  # The file and the table's key, as a prefix for messages.
    source: str  # Written like a MODEL argument.
    renames: bool  # True if `name` becomes the model's id.
    aliases: list[str]
    template: Path | None
    keep_alive: float | None
    sampling: dict[str, Any]
    options: dict[str, Any]  # The EngineOptions fields that the table sets.
    chat_defaults: dict[str, Any]  # The ChatDefaults fields that it sets.


class Config(NamedTuple):
    models: Sequence[ModelConfig] = ()
    keys: Sequence[Key] = ()


def read_config(file: Path, api_key: str | None = None) -> Config:
    """`api_key` is the server's `--api-key`, which no named key may equal."""
    document = _parse(file)
    _check_keys(document, Config._fields, f"{file}: ")
    models = _read_tables(file, document, "models", partial(_read_model, file.absolute().parent))
    keys = _read_tables(file, document, "keys", _read_key)
    holders = {api_key: "--api-key"}
    for key in keys:
        location = f"keys.{_quote_key(key.name)}"
        if (holder := holders.setdefault(key.secret, location)) != location:
            raise StokerError(f"{file}: {location} has the same key as {holder}")
    return Config(models, keys)


def _read_tables(
    file: Path, document: dict[str, Any], section: str, read: Callable[[str, dict[str, Any], str], T]
) -> list[T]:
    tables = []
    for name, fields in _as_table(document.get(section, {}), f"{file}: {section}").items():
        location = f"{file}: {section}.{_quote_key(name)}"
        if not name.strip():
            raise StokerError(f"{location}: a {section.removesuffix('s')}'s name cannot be empty")
        try:
            tables.append(read(name, _as_table(fields, location), location))
        except RequestError as error:
            raise StokerError(f"{location}.{error.param}: {error}") from None
    return tables


def _parse(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        # Windows tools write byte order marks and UTF-16. JSON's encoding detection handles both.
        return tomllib.loads(re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise StokerError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StokerError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        advice = "; put a path with backslashes in single quotes" if re.search(rb'"[A-Za-z]:\\[^\\]', data) else ""
        raise StokerError(f"{file} is not valid TOML: {error}{advice}") from None


def _read_key(name: str, fields: dict[str, Any], location: str) -> Key:
    _check_keys(fields, _KEY_SETTINGS, f"{location}.")
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise StokerError(f"{location}: a key's name has up to 64 letters, digits, '.', '@', '-' and '_'")
    settings = {setting: checked(value, _KEY_SETTINGS[setting], setting) for setting, value in fields.items()}
    require(
        settings.get("max_priority") in (None, *PRIORITIES), "max_priority", f"must be one of {', '.join(PRIORITIES)}"
    )
    secret, variable = settings.pop("key", None), settings.pop("key_env", None)
    if (secret is None) == (variable is None):
        raise StokerError(f"{location} needs either key or key_env")
    # No message names the variable, in case a secret was written in its place.
    source = f"{location}.key" if variable is None else f"{location}.key_env: the variable"
    if variable is not None and (secret := os.environ.get(variable)) is None:
        raise StokerError(f"{source} is not set")
    try:
        secret = parse_api_key(secret, source)
        require(secret.isascii(), source, "is not ASCII, so most clients cannot send it")
    except RequestError as error:  # Its message has the location already.
        raise StokerError(str(error)) from None
    return Key(name, secret, **settings)


def _read_model(folder: Path, name: str, fields: dict[str, Any], location: str) -> ModelConfig:
    _check_keys(fields, _MODEL_SETTINGS, f"{location}.")
    sampling = _as_table(fields.get("sampling", {}), f"{location}.sampling")
    _check_keys(sampling, SAMPLER_FIELDS, f"{location}.sampling.")
    sampling = {key: checked(value, SAMPLER_FIELDS[key], f"sampling.{key}") for key, value in sampling.items()}
    given = {key: value for key, value in fields.items() if key in _OPTIONS}
    options = engine_options(**given)
    values = {key: getattr(options, key) for key in given}
    if options.draft_model:
        values["speculate"] = f"draft:{_resolve_path(folder, options.draft_model)}"
    if options.lora:
        values["lora"] = tuple(f"{name}={_resolve_path(folder, source)}" for name, source in options.adapters.items())
    defaults = chat_defaults(**select(fields, _CHAT_DEFAULTS))
    template = checked(fields.get("chat_template"), str | None, "chat_template")
    if template is not None:
        template = _resolve_path(folder, template)
        if not os.path.isfile(template):  # noqa: PTH113
            raise RequestError(f"{template!r} is not a file", param="chat_template")
    return ModelConfig(
        name=name,
        location=location,
        source=_resolve_path(folder, checked(fields.get("model", name), str, "model")),
        renames="model" in fields,
        aliases=checked(fields.get("aliases", []), list[str], "aliases"),
        template=Path(template) if template else None,
        keep_alive=parse_keep_alive(fields.get("keep_alive")),
        sampling=sampling,
        options=values,
        chat_defaults=select(asdict(defaults), fields),
    )


def _resolve_path(folder: Path, name: str) -> str:
    """Resolves `name` against `folder`. A name that is not on disk stays as it is: it may be a Hugging Face id."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return str(path) if name and os.path.exists(path) else name  # noqa: PTH110 (Path.exists raises on a long name)


def _as_table(value: Any, location: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StokerError(f"{location} must be a table")
    return value


def _check_keys(fields: dict[str, Any], known: Collection[str], prefix: str) -> None:
    for key, value in fields.items():
        if key not in known:
            if close := difflib.get_close_matches(key.lower(), known, 1):
                advice = f"did you mean {close[0]}?"
            elif isinstance(value, dict) and known in (_MODEL_SETTINGS, _KEY_SETTINGS):
                advice = 'a name with a dot needs quotes, as in "a.b"'
            else:
                advice = f"the keys here are {', '.join(known)}"
            raise StokerError(f"{prefix}{_quote_key(key)} is not a known key; {advice}")


def _quote_key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key, ensure_ascii=False)
