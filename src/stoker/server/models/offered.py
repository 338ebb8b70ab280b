"""Keeps the list of offered models up to date with the disk."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.errors import ModelError, RequestError
from stoker.models.hub.locate import Located, locate
from stoker.models.hub.names import MAX_NAME_LENGTH, match_name, parse_hub_name
from stoker.models.hub.repository import cached_copies, repository_folder
from stoker.server.models.discovery import find_usable, why_unusable
from stoker.server.models.loader import Loader
from stoker.server.models.served import ServedModel
from stoker.server.models.specs import ModelSpec, ServeArgs, added_spec
from stoker.server.models.watch import Watch, cached_repository, watch_model, watch_stores

log = logging.getLogger(__name__)


class OfferedModels:
    """Any thread but the event loop may call its methods. Without `args`, the list is fixed.

    A model that the arguments or the config file name keeps its files until it is pulled through the server, because
    any program that shares the cache may download a newer revision.
    """

    def __init__(self, loader: Loader, args: ServeArgs | None) -> None:
        self._loader = loader
        self._args = args
        self._lock = threading.Lock()  # Held while the list is compared with the disk, or changed.
        self._comparisons = 0  # How many have begun.
        self._stores: Watch | None = None
        self._watches: dict[ServedModel, Watch] = {}
        self._must_scan = args is not None  # True while a model that may change has no watch.
        # Why a name is not offered. These are replaced and never changed, so reading takes no lock.
        self._removed: dict[str, str] = {}
        self._unusable: dict[str, str] = {}

    @property
    def models(self) -> tuple[ServedModel, ...]:
        return self._loader.offered

    def is_current(self, model: ServedModel) -> bool:
        """False if a rescan might replace or drop the model. It looks only at that model's files."""
        watch = self._watches.get(model)
        return not watch.changed() if watch else model.spec.origin == "named"

    def why_not_offered(self, name: str) -> str | None:
        """Returns why a model of this name is not offered, if it once was or is on disk."""
        reasons = self._removed | self._unusable
        found = match_name(name, reasons)
        if not found and len(name) <= MAX_NAME_LENGTH and (hub_name := parse_hub_name(name)) and not hub_name.variant:
            found = next((one for one in reasons if one.startswith(f"{hub_name}:")), None)  # The bare id meant it too.
        return f"{found} is not offered: {reasons[found]}" if found else None

    def with_files_of(self, name: str) -> ServedModel | None:
        """Returns the model whose files a Hugging Face name means, as `org/name` may mean `org/name:Q4_K_M`."""
        if len(name) > MAX_NAME_LENGTH or not (hub_name := parse_hub_name(name)):
            return None
        folder = repository_folder(hub_name.repository).name
        if not (related := [model for model in self.models if folder in model.own_files.parts]):
            return None
        with suppress(ModelError, OSError):
            copies = list(cached_copies(*hub_name))  # A named model may be on an earlier revision.
            # A model that the config file has renamed answers only to the names that it has there.
            return next((one for one in related if one.own_files in copies and one.name == one.spec.source), None)
        return None

    def rescan(self) -> None:
        """Lists the disk again if it has changed. Callers that arrive during a comparison all share the next one."""
        arrived = self._comparisons
        with self._lock:
            if self._comparisons == arrived:
                self._comparisons += 1
                watches = [self._stores] if self._stores else self._watches.values()
                if self._must_scan or any(watch.changed() for watch in watches):
                    self._scan()

    def offer(self, located: Located) -> ServedModel:
        """Adds a model that was pulled through this server. Raises ModelError if it cannot be served."""
        if self._args is None:
            raise ModelError("this server's list of models is fixed")
        with self._lock:
            self._set_models([_updated(model, located) for model in self.models])
            self._scan()
            for model in self.models:
                if (model.path, model.spec.model.adapter) == (located.path, located.adapter):
                    return model
            if reason := why_unusable(located.path):
                raise ModelError(f"{located.name} cannot be served: {reason}")
            spec = added_spec(located._replace(name=located.name.removesuffix(":latest")), "pulled", self._args)
            taken = [name for model in self.models for name in _names(model)]
            added = _read(spec)
            if clash := next((name for name in _names(added) if match_name(name, taken)), None):
                raise ModelError(f"{located.name} cannot be served: {clash} already names another model")
            self._set_models([*self.models, added])
            self._must_scan = True
            return added

    @contextmanager
    def withdrawn(self, is_deleted: Callable[[Path], bool]) -> Iterator[None]:
        """Keeps the models whose files the caller deletes unloaded, and then drops them unless the caller raises."""
        with self._lock:
            for model in self._loader.models:
                _check_deletable(model, is_deleted)
            affected = [model for model in self._loader.models if any(map(is_deleted, _weights(model)))]
            self._loader.withdraw(affected)
        deleted = False
        try:
            yield
            deleted = True
        finally:
            with self._lock:
                if deleted:
                    self._set_models([model for model in self.models if model not in affected])
                for model in affected:
                    model.withdrawn = deleted
                self._scan()

    def _scan(self) -> None:
        if (args := self._args) is None:
            return
        stores = None if args.models else watch_stores()
        watches = {model: watch_model(model.own_files) for model in self.models if model.spec.origin != "named"}
        chosen = [model for model in self.models if model.spec.origin != "disk"]
        models = list(filter(None, (_relocated(one) if one.spec.origin == "pulled" else one for one in chosen)))
        if stores:
            models += self._on_disk(models, args)
        self._set_models(models)
        self._stores = stores
        # A new model has no watch from before its files were read, so the next lookup scans once more.
        self._watches = {model: watches[model] for model in models if model in watches}
        self._must_scan = any(model not in watches for model in models if model.spec.origin != "named")

    def _on_disk(self, chosen: list[ServedModel], args: ServeArgs) -> list[ServedModel]:
        """Returns the usable models on disk, apart from those that were named or pulled."""
        known = {model.name: model for model in self.models if model.spec.origin == "disk"}
        other_names = [name for model in chosen for name in _names(model)]
        other_names += [name for model in known.values() for name in model.adapters.by_name]
        usable, unusable = find_usable([model.spec.model for model in chosen if model.spec.main], other_names)
        found = {name: model for name, model in known.items() if model.withdrawn}
        for located in usable:
            old = known.get(located.name)
            if old and (old.withdrawn or (old.spec.model == located and not old.files.changed())):
                found[old.name] = old
                continue
            try:
                found[located.name] = _read(added_spec(located, "disk", args), old)
            except (ModelError, OSError) as error:  # Its files have just changed again.
                unusable[located.name] = str(error)
        self._unusable = unusable
        return sorted(found.values(), key=lambda model: model.name)

    def _set_models(self, models: list[ServedModel]) -> None:
        before = {model.name: model for model in self.models}
        gone = before.keys() - {model.name for model in models}
        # The reasons are set first, so that no request finds such a name unknown, and gets another model for it.
        self._removed = self._removed | {name: "its files were removed" for one in gone for name in _names(before[one])}
        self._loader.set_offered(models)
        for name in sorted(gone):
            log.info("%s is no longer offered", name)
        for model in models:
            if model.name not in before:
                log.info("Offering %s", model.name)
            elif before[model.name] is not model:
                log.info("%s has new files, which its next request loads", model.name)


def _relocated(model: ServedModel) -> ServedModel | None:
    """Returns the model, its successor if its name now means other files, or None if it is gone."""
    if model.withdrawn:
        return model
    try:
        takes_paths = model.spec.origin == "named"  # Any other name came from a client.
        located = locate(model.spec.source, download=False, takes_paths=takes_paths)._replace(name=model.name)
    except (ModelError, OSError):
        return None
    if located != model.spec.model and not why_unusable(located.path):
        with suppress(ModelError, OSError):
            return _read(model.spec._replace(model=located), model)
    return model


def _updated(model: ServedModel, pulled: Located) -> ServedModel:
    """Returns a named model's successor if the pull has updated it, and otherwise the model."""
    spec = model.spec
    if spec.origin != "named" or spec.external or not cached_repository(model.own_files):
        return model
    successor = _relocated(model)
    return successor if successor and successor.own_files == pulled.own_files else model


def _check_deletable(model: ServedModel, is_deleted: Callable[[Path], bool]) -> None:
    """Raises unless the deletion spares the model, or can take it away as a whole."""
    draft = model.spec.options.draft_model
    adapters = [Path(adapter.path) for adapter in model.adapters.by_name.values()]
    loses_weights = any(map(is_deleted, _weights(model)))
    if loses_weights and model.spec.origin == "named":
        reason = f"they are those of {model.name}, which the server's arguments or config file name"
    elif loses_weights and model.withdrawn:
        reason = f"{model.name} is already being deleted"
    elif draft and is_deleted(Path(draft)):
        reason = f"{model.name} uses them as its draft model"
    elif any(map(is_deleted, adapters)):
        reason = f"{model.name} has them loaded as an adapter; unload that first"
    else:
        return
    raise RequestError(f"The files cannot be deleted: {reason}", code="conflict")


def _read(spec: ModelSpec, predecessor: ServedModel | None = None) -> ServedModel:
    """Reads the headers now, so that listing the model cannot fail once its files are gone."""
    model = ServedModel(spec)
    _ = model.estimate
    if predecessor:
        model.adapters, model.keep_alive = predecessor.adapters, predecessor.keep_alive or spec.keep_alive
    return model


def _names(model: ServedModel) -> list[str]:
    return [model.name, *model.aliases, *model.adapters.by_name]


def _weights(model: ServedModel) -> set[Path]:
    return {model.path, model.own_files}
