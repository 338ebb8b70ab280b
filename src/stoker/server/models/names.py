"""Resolves the names that requests use. A model's id, an alias or an adapter's name comes before a preset's."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

from stoker.api.models import ModelInfo
from stoker.errors import RequestError
from stoker.generation.preset import Preset
from stoker.models.hub.installed import stored_size
from stoker.models.hub.names import match_name
from stoker.models.hub.suggestions import SPEECH_MODEL, SUGGESTIONS
from stoker.server.models.offered import OfferedModels
from stoker.server.models.preset_store import list_presets, preset_key, read_preset, was_deleted
from stoker.server.models.served import ServedModel


class Selection(NamedTuple):
    """What a name selects: a model, and perhaps one of its adapters and a preset."""

    model: ServedModel
    adapter: str | None = None
    preset: Preset | None = None

    @property
    def name(self) -> str:
        return self.preset.name if self.preset else self.adapter or self.model.name

    @property
    def info(self) -> ModelInfo:
        info: ModelInfo = self.model
        if self.adapter:
            adapter = self.model.adapters.by_name.get(self.adapter)  # Another request may unload it.
            size = stored_size(Path(adapter.path)) if adapter else 0
            info = _derived(info, name=self.adapter, kind="adapter", size=size, deletable=False)
        if self.preset:
            defaults = info.sampling_defaults | self.preset.sampling
            fields = {"preset": self.preset, "sampling_defaults": defaults, "deletable": True}
            info = _derived(info, name=self.preset.name, kind="preset", **fields)
        return info


class _DerivedInfo:
    def __init__(self, base: ModelInfo, fields: dict[str, Any]) -> None:
        self._base = base
        vars(self).update(fields, parent=base.name, aliases=())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def _derived(base: ModelInfo, **fields: Any) -> ModelInfo:
    """Returns a description that is the base's, apart from the given fields."""
    return cast(ModelInfo, _DerivedInfo(base, fields))


class Names:
    """Its methods may read the disk, so the event loop must not call them. `check_serving` raises to refuse them."""

    def __init__(self, offered: OfferedModels, check_serving: Callable[[], None]) -> None:
        self.lock = threading.Lock()  # Whoever adds a name holds it, which keeps names unique.
        self._offered = offered
        self._check_serving = check_serving

    def listed(self) -> list[Selection]:
        self._check_serving()
        self._offered.rescan()
        return self._listed()

    def find(self, name: str | None) -> Selection | None:
        """Returns what has this very name, in any of its spellings. Raises for a preset that cannot be used."""
        if (found := self.find_model(name)) or not name or not (preset := read_preset(name)):
            return found
        if not (base := self._match(preset.base)):
            reason = f"the preset {preset.name} is for {preset.base}, which is not offered"
            raise self._not_found(f"the model was not found: {reason}")
        return base._replace(preset=preset)

    def find_model(self, name: str | None) -> Selection | None:
        """Like `find`, but leaves presets out."""
        self._check_serving()
        found = self._match(name)
        if found and self._offered.is_current(found.model):
            return found
        self._offered.rescan()
        return self._match(name)

    def require(self, name: str, param: str = "model") -> Selection:
        if found := self.find(name):
            return found
        reasons = "the model was not found", self._why_not_offered(name)  # `ollama rm` looks for the words "not found".
        raise self._not_found(": ".join(filter(None, reasons)), param)

    def select(self, name: str | None, task: str) -> Selection:
        """Like `find`, but another name selects the only model for the task, because agents send their own names."""
        if found := self.find(name):
            return found
        if ".." in (name or "").split("/"):
            raise RequestError("model is the id of a served model, never a path", param="model")
        main = [model for model in self._offered.models if model.spec.main]
        able = main if len(main) == 1 else [model for model in main if task in model.engine_info.features]
        # A pull must not break the clients of the model that the server was started with.
        candidates = [model for model in able if model.spec.origin != "pulled"] or able
        reason = self._why_not_offered(name) if name else None
        # An unknown name may be that of an adapter that was misspelt or has been unloaded.
        if len(candidates) == 1 and not reason and not (name and candidates[0].adapters.ever_used):
            return Selection(candidates[0])
        raise self._not_found(reason, task=task)

    def check_free_for_preset(self, name: str, param: str) -> None:
        taken = self.find_model(name)
        taken = taken or next(
            (one for key, one in self._by_name().items() if preset_key(key) == preset_key(name)), None
        )
        if taken:
            message = f"{param} already names {taken.name}, which a preset cannot replace; choose another name"
            raise RequestError(message, param=param, code="conflict")

    def _why_not_offered(self, name: str) -> str | None:
        return f"the preset {name} was deleted" if was_deleted(name) else self._offered.why_not_offered(name)

    def _not_found(self, reason: str | None, param: str = "model", task: str = "") -> RequestError:
        listed = self._listed()
        if task == "transcribe":
            listed = [selection for selection in listed if task in selection.model.engine_info.features]
        if names := ", ".join(selection.name for selection in listed):
            advice = f"{param} must be one of {names}"
        elif task == "transcribe":
            advice = f"this server offers no speech model; to add one, try: stoker serve MODEL {SPEECH_MODEL}"
        else:
            advice = f"this server has no model yet; to get one, try: stoker pull {SUGGESTIONS[0].name}"
        return RequestError(f"{reason}; {advice}" if reason else advice, param=param, code="model_not_found")

    def _listed(self) -> list[Selection]:
        models = self._offered.models
        listed = [Selection(model, adapter) for model in models for adapter in (None, *model.adapters.by_name)]
        for preset in list_presets():
            if not self._match(preset.name) and (base := self._match(preset.base)):
                listed.append(base._replace(preset=preset))
        return listed

    def _by_name(self) -> dict[str, Selection]:
        models = self._offered.models
        names = {one: Selection(model) for model in models for one in (model.name, *model.aliases)}
        return names | {one: Selection(model, one) for model in models for one in model.adapters.by_name}

    def _match(self, name: str | None) -> Selection | None:
        if not name:
            return None
        if found := match_name(name, names := self._by_name()):
            return names[found]
        return Selection(model) if (model := self._offered.with_files_of(name)) else None
