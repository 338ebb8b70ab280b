"""Resolves the names that requests use. A model's id, an alias or an adapter's name comes before a preset's."""

import threading
from collections.abc import Callable

from stoker.errors import RequestError
from stoker.models.hub.names import match_name
from stoker.server.models.inventory import Inventory
from stoker.server.models.preset_store import list_presets, plain_name, read_preset, was_deleted
from stoker.server.models.selection import Selection

_FIRST_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Names:
    """Its methods may read the disk, so the event loop must not call them. `check_serving` raises to refuse them."""

    def __init__(self, inventory: Inventory, check_serving: Callable[[], None]) -> None:
        self.lock = threading.Lock()  # Whoever adds a name holds it, which keeps names unique.
        self._inventory = inventory
        self._check_serving = check_serving

    def listed(self) -> list[Selection]:
        self._check_serving()
        self._inventory.rescan()
        return self._listed()

    def find(self, name: str | None) -> Selection | None:
        """Returns what has this very name, in any of its spellings. Raises for a preset that cannot be used."""
        if (found := self.find_model(name)) or not name or not (preset := read_preset(name)):
            return found
        if not (base := self._offered(preset.base)):
            reason = f"the preset {preset.name} is for {preset.base}, which is not offered"
            raise self._not_found(f"model was not found: {reason}")
        return base._replace(preset=preset)

    def find_model(self, name: str | None) -> Selection | None:
        """Like `find`, but leaves presets out."""
        self._check_serving()
        found = self._offered(name)
        if found and self._inventory.is_current(found.model):
            return found
        self._inventory.rescan()
        return self._offered(name)

    def require(self, name: str, param: str = "model") -> Selection:
        if found := self.find(name):
            return found
        reasons = f"{param} was not found", self._absence(name)  # `ollama rm` looks for the words "not found".
        raise self._not_found(": ".join(filter(None, reasons)), param)

    def select(self, name: str | None, task: str) -> Selection:
        """Like `find`, but another name selects the only model for the task, because agents send their own names."""
        if found := self.find(name):
            return found
        if ".." in (name or "").split("/"):
            raise RequestError("model is the id of a served model, never a path", param="model")
        main = [model for model in self._inventory.models if model.spec.main]
        able = main if len(main) == 1 else [model for model in main if task in model.engine_info.features]
        # A pull must not break the clients of the model that the server was started with.
        candidates = [model for model in able if model.spec.origin != "pulled"] or able
        absence = self._absence(name) if name else None
        # An unknown name may be that of an adapter that was misspelt or has been unloaded.
        if len(candidates) == 1 and not absence and not (name and candidates[0].adapters.ever_used):
            return Selection(candidates[0])
        raise self._not_found(absence)

    def check_free_for_preset(self, name: str, param: str) -> None:
        taken = self.find_model(name)
        taken = taken or next((one for key, one in self._table().items() if plain_name(key) == plain_name(name)), None)
        if taken:
            message = f"{param} already names {taken.name}, which a preset cannot replace; choose another name"
            raise RequestError(message, param=param, code="conflict")

    def _absence(self, name: str) -> str | None:
        return f"the preset {name} was deleted" if was_deleted(name) else self._inventory.absence(name)

    def _not_found(self, absence: str | None, param: str = "model") -> RequestError:
        if names := ", ".join(selection.name for selection in self._listed()):
            advice = f"{param} must be one of {names}"
        else:
            advice = f"this server has no model yet; to get one, try: stoker pull {_FIRST_MODEL}"
        return RequestError(f"{absence}; {advice}" if absence else advice, param=param, code="model_not_found")

    def _listed(self) -> list[Selection]:
        models = self._inventory.models
        listed = [Selection(model, adapter) for model in models for adapter in (None, *model.adapters.by_name)]
        for preset in list_presets():
            if not self._offered(preset.name) and (base := self._offered(preset.base)):
                listed.append(base._replace(preset=preset))
        return listed

    def _table(self) -> dict[str, Selection]:
        models = self._inventory.models
        names = {one: Selection(model) for model in models for one in (model.name, *model.aliases)}
        return names | {one: Selection(model, one) for model in models for one in model.adapters.by_name}

    def _offered(self, name: str | None) -> Selection | None:
        if not name:
            return None
        if found := match_name(name, names := self._table()):
            return names[found]
        return Selection(model) if (model := self._inventory.with_files_of(name)) else None
