"""What a name selects: a model, and perhaps one of its adapters and a preset."""

from pathlib import Path
from typing import Any, NamedTuple, cast

from stoker.api.models import ModelInfo
from stoker.generation.preset import Preset
from stoker.models.hub.installed import stored_size
from stoker.server.models.served import ServedModel


class Selection(NamedTuple):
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
            info = _derived(info, name=self.adapter, kind="adapter", size=size)
        if self.preset:
            defaults = info.sampling_defaults | self.preset.sampling
            info = _derived(info, name=self.preset.name, kind="preset", preset=self.preset, sampling_defaults=defaults)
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
