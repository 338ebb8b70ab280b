"""The file that `--config` names: a TOML table for each model."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from stoker.api.keep_alive import parse_keep_alive
from stoker.checks import checked
from stoker.errors import RequestError, StokerError
from stoker.generation.request.types import check_sampling
from stoker.options import EngineOptions, engine_options

_OPTIONS = tuple(name for name in EngineOptions.__struct_fields__ if name != "listen")
_KEYS = ("model", "aliases", "chat_template", "keep_alive", "sampling", *_OPTIONS)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Table(NamedTuple):
    name: str
    place: str  # the file and the table's key, to start a message with
    source: str  # a MODEL argument
    renames: bool  # the table's name is the model's id
    aliases: list[str]
    template: Path | None
    keep_alive: float | None
    sampling: dict[str, Any]
    options: dict[str, Any]  # those that it sets, as in EngineOptions


def read_config(file: Path) -> list[Table]:
    document = _parse(file)
    _check_keys(document, ["models"], f"{file}: ")
    tables = []
    for name, fields in _as_table(document.get("models", {}), f"{file}: models").items():
        place = f"{file}: models.{_written(name)}"
        if not name.strip():
            raise StokerError(f"{place}: a model's name cannot be empty")
        tables.append(_read_table(name, _as_table(fields, place), place, file.absolute().parent))
    return tables


def _parse(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        # Windows tools write byte order marks and UTF-16, which JSON's rule for telling encodings apart covers.
        return tomllib.loads(re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise StokerError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StokerError(f"{file} is not UTF-8 text; save it as that") from None
    except (ValueError, RecursionError) as error:
        raise StokerError(f"{file} is not valid TOML: {error}") from None


def _read_table(name: str, fields: dict[str, Any], place: str, folder: Path) -> Table:
    _check_keys(fields, _KEYS, f"{place}.")
    sampling = _as_table(fields.get("sampling", {}), f"{place}.sampling")
    _check_keys(sampling, _SAMPLING, f"{place}.sampling.")
    with _mistakes_in(f"{place}.sampling"):
        sampling = dict(check_sampling(sampling))
    with _mistakes_in(place):
        given = {key: value for key, value in fields.items() if key in _OPTIONS}
        options = engine_options(**given)
        values = {key: getattr(options, key) for key in given}
        if options.draft_model:
            values["speculate"] = f"draft:{_beside(folder, options.draft_model)}"
        template = checked(fields.get("chat_template"), str | None, "chat_template")
        if template is not None and not os.path.isfile(template := _beside(folder, template)):  # noqa: PTH113
            raise RequestError(f"{template!r} is not a file", param="chat_template")
        return Table(
            name=name,
            place=place,
            source=_beside(folder, checked(fields.get("model", name), str, "model")),
            renames="model" in fields,
            aliases=checked(fields.get("aliases", []), list[str], "aliases"),
            template=Path(template) if template else None,
            keep_alive=parse_keep_alive(fields.get("keep_alive")),
            sampling=sampling,
            options=values,
        )


def _beside(folder: Path, name: str) -> str:
    """A path counts from the file's folder. What is not on disk may be a Hugging Face id."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return str(path) if name and os.path.exists(path) else name  # noqa: PTH110 (Path.exists raises on a long name)


def _as_table(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise StokerError(f"{place} must be a table")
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
            raise StokerError(f"{prefix}{_written(key)} is not a known key; {advice}")


@contextmanager
def _mistakes_in(place: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StokerError(f"{place}.{error.param}: {error}") from None


def _written(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key, ensure_ascii=False)
