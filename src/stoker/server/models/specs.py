"""Decides which models to serve and how to load each, from the arguments, the config file and the disk."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from stoker.errors import ModelError, StokerError
from stoker.images.allowlist import EMPTY_ALLOWLIST, MediaAllowlist
from stoker.models.hub.locate import Located, locate, with_paths_located
from stoker.models.hub.names import match_name, same_model
from stoker.options import ChatDefaults, EngineOptions
from stoker.server.config import Config, ModelConfig
from stoker.server.models.discovery import find_usable

log = logging.getLogger(__name__)

_DEFAULT_KEEP_ALIVE = 300

# How a model came to be offered: by an argument or the config file, by being on disk, or by a pull through the server.
Origin = Literal["named", "disk", "pulled"]


class _Choice(NamedTuple):
    model: Located
    table: ModelConfig | None = None
    origin: Origin = "named"


class ModelSpec(NamedTuple):
    model: Located
    options: EngineOptions = EngineOptions()
    template: Path | None = None
    chat_defaults: ChatDefaults = ChatDefaults()
    aliases: Sequence[str] = ()
    sampling: Mapping[str, Any] = {}
    keep_alive: float = math.inf
    allowlist: MediaAllowlist = EMPTY_ALLOWLIST
    fim_deadline: float | None = None  # In seconds.
    main: bool = True  # False if it is only the FIM model.
    serves_fim: bool = False  # True if it gets every fill-in-the-middle request.
    at_start: bool = False  # If False, it loads on first use.
    external: bool = False  # True if others start its engines. It then reserves no memory and is never unloaded.
    origin: Origin = "named"
    source: str = ""  # The name by which it is found on disk. The config file may have given it another.

    @property
    def adapter_paths(self) -> list[Path]:
        """The model's default adapter, if it has one, and its named ones."""
        return list(filter(None, (self.model.adapter, *map(Path, self.options.adapters.values()))))


class ServeArgs(NamedTuple):
    """The arguments of `stoker serve` that concern models."""

    models: Sequence[str]
    options: EngineOptions
    template: Path | None = None
    fim_model: str | None = None
    config: Config = Config()
    keep_alive: float | None = None
    chat_defaults: ChatDefaults = ChatDefaults()
    allowlist: MediaAllowlist = EMPTY_ALLOWLIST
    fim_deadline: float | None = None  # In seconds.


def resolve_specs(args: ServeArgs) -> list[ModelSpec]:
    """Downloads the named models that are not on disk. With none named and none on disk, the list is empty."""
    if args.options.listen and (len(args.models) != 1 or args.fim_model):
        raise StokerError("--listen needs exactly one model, and no --fim-model: name the one that the engines run")
    if args.options.lora and len(args.models) != 1:
        raise StokerError("--lora needs exactly one model; with several, set lora in their tables of the config file")
    tables = list(args.config.models)
    main = [_resolve(argument, tables, args.options) for argument in args.models]
    main = main or _configured_and_installed(tables, args.options)
    fim = _resolve(args.fim_model, tables, args.options) if args.fim_model else None
    main = [fim if fim and one.model == fim.model and one.table == fim.table else one for one in main]
    chosen = [*main, fim] if fim and fim not in main else main
    for one in tables:
        if all(one is not choice.table for choice in chosen):
            log.warning("%s is not used: it is none of the models that were named", one.location)

    specs = []
    for choice in chosen:
        is_fim = choice == fim
        at_start = len(args.models) == 1 or is_fim
        spec = ModelSpec(choice.model, main=choice in main, serves_fim=is_fim, at_start=at_start, origin=choice.origin)
        specs.append(_configured(spec, args, choice.table))
    _check_names(chosen, specs)
    return specs


def added_spec(model: Located, origin: Origin, args: ServeArgs) -> ModelSpec:
    """Returns the spec of a model that is added while the server runs."""
    if args.models:  # These flags were written for the named models, and would break another.
        speculate = "auto" if args.options.draft_model else args.options.speculate
        args = args._replace(template=None, options=replace(args.options, listen=None, lora=(), speculate=speculate))
    choice = _with_table(model, args.config.models) if origin == "pulled" else _Choice(model)
    return _configured(ModelSpec(choice.model, origin=origin), args, choice.table)._replace(source=model.name)


def _resolve(argument: str, tables: list[ModelConfig], options: EngineOptions) -> _Choice:
    for table in tables:
        if table.renames and argument == table.name:
            return _Choice(_locate_table(table, options), table)
    own = next((table.options for table in tables if same_model(table.source, argument)), {})
    return _with_table(locate(argument, replace(options, **own)), tables)


def _with_table(model: Located, tables: Sequence[ModelConfig]) -> _Choice:
    for table in tables:
        if same_model(table.source, model.name) or table.source == str(model.own_files):
            return _Choice(model._replace(name=table.name) if table.renames else model, table)
    return _Choice(model)


def _locate_table(table: ModelConfig, options: EngineOptions) -> Located:
    try:
        model = locate(table.source, replace(options, **table.options))
    except ModelError as error:
        raise ModelError(f"{table.location}{'.model' if table.renames else ''}: {error}") from None
    return model._replace(name=table.name) if table.renames else model


def _configured_and_installed(tables: list[ModelConfig], options: EngineOptions) -> list[_Choice]:
    configured = [_Choice(_locate_table(table, options), table) for table in tables]
    aliases = [alias for table in tables for alias in table.aliases]
    usable, _ = find_usable([choice.model for choice in configured], aliases)
    return [*configured, *(_Choice(model, origin="disk") for model in usable)]


def _configured(spec: ModelSpec, args: ServeArgs, table: ModelConfig | None) -> ModelSpec:
    """Applies the flags that are relevant to this model, then its config table, which overrides them."""
    options = args.options
    if options.draft_model and not spec.main:  # The draft model has the main models' vocabulary.
        options = replace(options, speculate="auto")
    if not spec.main:
        options = replace(options, lora=())
    if not (spec.at_start and spec.main):
        options = _applicable_options(spec.model.path, options)
    spec = spec._replace(
        template=args.template if spec.main else None,
        external=bool(options.listen),
        allowlist=args.allowlist,
        fim_deadline=args.fim_deadline,
        source=table.source if table else spec.model.name,
    )
    keep_alives = [args.keep_alive, math.inf if spec.at_start else _DEFAULT_KEEP_ALIVE]
    defaults = args.chat_defaults
    if table:
        defaults = replace(defaults, **table.chat_defaults)
        options = replace(options, **table.options)
        spec = spec._replace(template=table.template or spec.template, aliases=table.aliases, sampling=table.sampling)
        keep_alives.insert(0, table.keep_alive)
    keep_alive = math.inf if spec.external else next(one for one in keep_alives if one is not None)
    return spec._replace(options=with_paths_located(options), chat_defaults=defaults, keep_alive=keep_alive)


def _applicable_options(path: Path, options: EngineOptions) -> EngineOptions:
    """Drops the options that apply only to other checkpoint formats."""
    from stoker.models.reader import open_checkpoint
    from stoker.models.runtime_choice import options_for_format, restricted_options

    return options_for_format(options, open_checkpoint(path).format) if restricted_options(options) else options


def _check_names(chosen: list[_Choice], specs: list[ModelSpec]) -> None:
    names = [choice.model.name for choice in chosen]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ModelError(f"two models are named {repeated[0]}")
    for table in filter(None, (choice.table for choice in chosen)):
        for alias in table.aliases:
            if alias in names:
                raise ModelError(f"{table.location}.aliases: {alias!r} already names a model")
            names.append(alias)
    for name in (name for spec in specs for name in spec.options.adapters):
        if match_name(name, names):
            raise ModelError(f"the adapter's name {name!r} already names a model or another adapter")
        names.append(name)
