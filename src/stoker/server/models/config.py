"""Reads the `--config` file, which has a TOML table for each model."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from stoker.api.keep_alive import parse_keep_alive
from stoker.checks import checked
from stoker.errors import RequestError, StokerError
from stoker.options import EngineOptions, engine_options
from stoker.protocol.sampling import SAMPLER_FIELDS

_OPTIONS = tuple(name for name in EngineOptions.__struct_fields__ if name != "listen")
_KEYS = ("model", "aliases", "chat_template", "keep_alive", "sampling", *_OPTIONS)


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


def read_config(file: Path) -> list[ModelConfig]:
    document = _parse(file)
    _check_keys(document, ["models"], f"{file}: ")
    tables = []
    for name, fields in _as_table(document.get("models", {}), f"{file}: models").items():
        location = f"{file}: models.{_quote_key(name)}"
        if not name.strip():
            raise StokerError(f"{location}: a model's name cannot be empty")
        try:
            tables.append(_read_table(name, _as_table(fields, location), location, file.absolute().parent))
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
        raise StokerError(f"{file} is not valid TOML: {error}") from None


def _read_table(name: str, fields: dict[str, Any], location: str, folder: Path) -> ModelConfig:
    _check_keys(fields, _KEYS, f"{location}.")
    sampling = _as_table(fields.get("sampling", {}), f"{location}.sampling")
    _check_keys(sampling, SAMPLER_FIELDS, f"{location}.sampling.")
    sampling = {key: checked(value, SAMPLER_FIELDS[key], f"sampling.{key}") for key, value in sampling.items()}
    given = {key: value for key, value in fields.items() if key in _OPTIONS}
    options = engine_options(**given)
    values = {key: getattr(options, key) for key in given}
    if options.draft_model:
        values["speculate"] = f"draft:{_resolve_path(folder, options.draft_model)}"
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
            elif isinstance(value, dict) and known is _KEYS:
                advice = 'a name with a dot needs quotes, as in [models."qwen2.5"]'
            else:
                advice = f"the keys here are {', '.join(known)}"
            raise StokerError(f"{prefix}{_quote_key(key)} is not a known key; {advice}")


def _quote_key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key, ensure_ascii=False)
