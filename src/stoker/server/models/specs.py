"""Which models a server offers and how each is to be loaded, from its arguments, its config file and the disk."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stoker.errors import ModelError, StokerError
from stoker.models.hub.installed import installed_models
from stoker.models.hub.locate import Located, locate, with_draft_model_located
from stoker.options import EngineOptions

if TYPE_CHECKING:
    from stoker.server.models.config import Table

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 300


class ModelSpec(NamedTuple):
    model: Located
    options: EngineOptions = EngineOptions()
    template: Path | None = None
    aliases: Sequence[str] = ()
    sampling: Mapping[str, Any] = {}
    keep_alive: float = math.inf
    main: bool = True  # False if it is there only to infill
    infills: bool = False  # it takes every fill-in-the-middle request
    at_start: bool = False  # otherwise it loads on first use
    permanent: bool = False  # its engines are someone else's, so it is neither measured nor unloaded


class ServeArgs(NamedTuple):
    """What the command line says about models."""

    models: Sequence[str]
    options: EngineOptions
    template: Path | None = None
    fim_model: str | None = None
    config: Path | None = None
    keep_alive: float | None = None


def resolve_specs(choice: ServeArgs) -> list[ModelSpec]:
    """Downloads what the user has named and the disk lacks."""
    if choice.options.listen and (len(choice.models) != 1 or choice.fim_model):
        raise StokerError("--listen needs exactly one model, and no --fim-model: name the one that the engines run")
    tables: list[Table] = []
    if choice.config:
        from stoker.server.models.config import read_config

        tables = read_config(choice.config)
    main = [_resolve(argument, tables) for argument in choice.models] or _everything(tables, choice.options)
    fim = _resolve(choice.fim_model, tables) if choice.fim_model else None
    chosen = [*main, fim] if fim and fim not in main else main
    if not chosen:
        raise ModelError("there are no models on disk; name one, such as HuggingFaceTB/SmolLM2-360M-Instruct")
    for table in tables:
        if all(table is not used for _, used in chosen):
            log.warning("%s is not used: it is none of the models that were named", table.place)

    entries = []
    for one in chosen:
        at_start = len(choice.models) == 1 or one == fim
        entry = ModelSpec(
            one[0], main=one in main, infills=one == fim, at_start=at_start, permanent=bool(choice.options.listen)
        )
        entries.append(_configured(entry, choice, one[1]))
    _check_names(chosen)
    return entries


def _resolve(argument: str, tables: "list[Table]") -> "tuple[Located, Table | None]":
    for table in tables:
        if table.renames and argument == table.name:
            return _locate_table(table), table
    model = locate(argument)
    for table in tables:
        if table.source in (model.name, str(model.path)):
            return (model._replace(name=table.name) if table.renames else model), table
    return model, None


def _locate_table(table: "Table") -> Located:
    try:
        model = locate(table.source)
    except ModelError as error:
        raise ModelError(f"{table.place}{'.model' if table.renames else ''}: {error}") from None
    return model._replace(name=table.name) if table.renames else model


def _everything(tables: "list[Table]", options: EngineOptions) -> "list[tuple[Located, Table | None]]":
    from stoker.models.reader import summarize

    found: list[tuple[Located, Table | None]] = [(_locate_table(table), table) for table in tables]
    taken = {part for model, _ in found for part in model} | {alias for table in tables for alias in table.aliases}
    for name, path, *_ in installed_models():
        try:
            if name not in taken and path not in taken and summarize(path, options).task:
                found.append((Located(name, path), None))
        except ModelError as error:
            log.warning("%s is not offered: %s", name, error)
    return found


def _configured(entry: ModelSpec, choice: ServeArgs, table: "Table | None") -> ModelSpec:
    """A flag is for every model that it can be meant for, and a model's table overrides it."""
    options = choice.options
    if options.draft_model and not entry.main:  # it was chosen for the main models' vocabulary
        options = replace(options, speculate="auto")
    if not (entry.at_start and entry.main):
        options = _meant_for(entry.model.path, options)
    entry = entry._replace(template=choice.template if entry.main else None)
    wishes = [choice.keep_alive, math.inf if entry.at_start else _KEEP_ALIVE_SECONDS]
    if table:
        options = replace(options, **table.options)
        entry = entry._replace(
            template=table.template or entry.template, aliases=table.aliases, sampling=table.sampling
        )
        wishes.insert(0, table.keep_alive)
    keep_alive = math.inf if entry.permanent else next(wish for wish in wishes if wish is not None)
    return entry._replace(options=with_draft_model_located(options), keep_alive=keep_alive)


def _meant_for(path: Path, options: EngineOptions) -> EngineOptions:
    """Without the flags that only other formats have."""
    from stoker.models.reader import open_checkpoint
    from stoker.models.runtime_choice import options_for_format, restricted_options

    return options_for_format(options, open_checkpoint(path).format) if restricted_options(options) else options


def _check_names(chosen: "list[tuple[Located, Table | None]]") -> None:
    names = [model.name for model, _ in chosen]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ModelError(f"two models are named {repeated[0]}")
    for _, table in chosen:
        for alias in table.aliases if table else ():
            if table and alias in names:
                raise ModelError(f"{table.place}.aliases: {alias!r} already names a model")
            names.append(alias)
