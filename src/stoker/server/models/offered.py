"""Keeps the list of offered models up to date with the disk."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.errors import ModelError, RequestError
from stoker.models.hub.locate import Located, locate
from stoker.models.hub.names import match_name, parse_hub_name
from stoker.models.hub.repository import find_cached, repository_folder
from stoker.server.models.discovery import find_usable, why_unusable
from stoker.server.models.loader import Loader
from stoker.server.models.served import ServedModel
from stoker.server.models.specs import ModelSpec, ServeArgs, added_spec
from stoker.server.models.watch import Watch, cached_repository, watch_model, watch_stores

log = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 1024  # Any client may send a name, so a longer one is not parsed.


class OfferedModels:
    """Without `args`, the list is fixed. Any thread but the event loop may call its methods."""

    def __init__(self, loader: Loader, args: ServeArgs | None) -> None:
        self._loader = loader
        self._args = args
        self._lock = threading.Lock()  # Held while the list is compared with the disk, or changed.
        self._checks = 0  # How many comparisons have begun.
        self._stores: Watch | None = None
        self._watches: dict[ServedModel, Watch] = {}
        self._settled = args is None  # False until every model that follows the disk has a watch.
        # Why a name is not offered. These are replaced and never changed, so reading takes no lock.
        self._removed: dict[str, str] = {}
        self._unusable: dict[str, str] = {}

    @property
    def models(self) -> tuple[ServedModel, ...]:
        return self._loader.offered

    def is_current(self, model: ServedModel) -> bool:
        """False if a rescan might replace or drop the model. It looks only at that model's files."""
        watch = self._watches.get(model)
        return not watch.changed() if watch else not self._follows_disk(model)

    def why_not_offered(self, name: str) -> str | None:
        """Returns why a model of this name is not offered, if it once was or is on disk."""
        reasons = self._removed | self._unusable
        found = match_name(name, reasons)
        if not found and len(name) <= _MAX_NAME_LENGTH and (hub_name := parse_hub_name(name)) and not hub_name.variant:
            found = next((one for one in reasons if one.startswith(f"{hub_name}:")), None)  # The bare id meant it too.
        return f"{found} is not offered: {reasons[found]}" if found else None

    def with_files_of(self, name: str) -> ServedModel | None:
        """Returns the model that has the files of a Hugging Face name, such as `org/name` for `org/name:Q4_K_M`."""
        if len(name) > _MAX_NAME_LENGTH or not (hub_name := parse_hub_name(name)):
            return None
        folder = repository_folder(hub_name.repository).name
        if not (related := [model for model in self.models if folder in _own_files(model).parts]):
            return None
        with suppress(ModelError, OSError):
            path = find_cached(*hub_name)
            # A model that the config file has renamed answers only to the names that it has there.
            return next((one for one in related if _own_files(one) == path and one.name == one.spec.source), None)
        return None

    def rescan(self) -> None:
        """Lists the disk again if it has changed. Callers that arrive during a check all share the next one."""
        arrived = self._checks
        with self._lock:
            if self._checks == arrived:
                self._checks += 1
                watches = [self._stores] if self._stores else self._watches.values()
                if not self._settled or any(watch.changed() for watch in watches):
                    self._scan()

    def offer(self, located: Located) -> ServedModel:
        """Adds a model that was pulled through this server. Raises ModelError if it cannot be served."""
        if self._args is None:
            raise ModelError("this server's list of models is fixed")
        with self._lock:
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
            self._settled = False
            return added

    @contextmanager
    def withdrawn(self, model: ServedModel) -> Iterator[None]:
        """Keeps the model unloaded while the caller deletes its files, and then drops it unless the caller raises."""
        files = _own_files(model)
        with self._lock:
            users = [one for one in self._loader.models if one.name == model.name or files in _used_files(one)]
            for one in users:
                if one.spec.origin == "named" or one.spec.options.draft_model == str(files):
                    message = f"{model.name} cannot be deleted: the server's arguments or config file name its files"
                    raise RequestError(message, param="model", code="conflict")
            if model.withdrawn:
                raise RequestError(f"{model.name} is already being deleted", param="model", code="conflict")
            self._loader.withdraw(users)
        kept = users
        try:
            yield
            kept = [one for one in users if one.name != model.name]
        finally:
            with self._lock:
                self._set_models([one for one in self.models if one not in users or one in kept])
                for one in kept:
                    one.withdrawn = False
                self._scan()

    def _follows_disk(self, model: ServedModel) -> bool:
        """A named model moves to a newer snapshot, but is otherwise left alone. One with a path has no snapshots."""
        spec = model.spec
        if self._args is None or spec.external:
            return False
        return spec.origin != "named" or bool(parse_hub_name(spec.source))

    def _scan(self) -> None:
        if (args := self._args) is None:
            return
        stores = None if args.models else watch_stores()
        watches = {model: watch_model(_own_files(model)) for model in self.models if self._follows_disk(model)}
        chosen = (self._relocated(model) for model in self.models if model.spec.origin != "disk")
        models = [model for model in chosen if model]
        if stores:
            models += self._on_disk(models, args)
        self._set_models(models)
        self._stores = stores
        # A new model has no watch from before its files were read, so the next lookup scans once more.
        self._watches = {model: watches[model] for model in models if model in watches}
        self._settled = all(model in watches for model in models if self._follows_disk(model))

    def _relocated(self, model: ServedModel) -> ServedModel | None:
        """Returns a named or pulled model, its successor if its name now means other files, or None if it is gone."""
        spec = model.spec
        is_named = spec.origin == "named"
        if model.withdrawn or not self._follows_disk(model) or (is_named and not cached_repository(_own_files(model))):
            return model
        try:
            located = locate(spec.source, download=False)._replace(name=model.name)
        except (ModelError, OSError):
            return model if is_named else None
        if located == spec.model or why_unusable(located.path):
            return model
        with suppress(ModelError, OSError):
            return _read(spec._replace(model=located), model)
        return model

    def _on_disk(self, chosen: list[ServedModel], args: ServeArgs) -> list[ServedModel]:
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


def _read(spec: ModelSpec, predecessor: ServedModel | None = None) -> ServedModel:
    """Reads the headers now, so that listing the model cannot fail once its files are gone."""
    model = ServedModel(spec)
    _ = model.estimate
    if predecessor:
        model.adapters, model.keep_alive = predecessor.adapters, predecessor.keep_alive or spec.keep_alive
    return model


def _names(model: ServedModel) -> list[str]:
    return [model.name, *model.aliases, *model.adapters.by_name]


def _own_files(model: ServedModel) -> Path:
    """Returns what its name stands for, which is the adapter if the name is an adapter's."""
    return model.spec.model.adapter or model.path


def _used_files(model: ServedModel) -> list[Path]:
    draft = model.spec.options.draft_model
    return [model.path, *model.spec.adapter_paths, *([Path(draft)] if draft else [])]
