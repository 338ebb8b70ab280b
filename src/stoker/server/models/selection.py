"""What a name selects: a model, and perhaps one of its adapters."""

from pathlib import Path
from typing import Any, NamedTuple, cast

from stoker.api.models import ModelInfo
from stoker.models.hub.installed import stored_size
from stoker.server.models.served import ServedModel


class Selection(NamedTuple):
    model: ServedModel
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.model.name

    @property
    def info(self) -> ModelInfo:
        if self.adapter is None:
            return self.model
        adapter = self.model.adapters.by_name.get(self.adapter)  # Another request may unload it.
        size = stored_size(Path(adapter.path)) if adapter else 0
        return cast(ModelInfo, _DerivedInfo(self.model, name=self.adapter, kind="adapter", size=size))


class _DerivedInfo:
    """Implements `ModelInfo`. It describes its base, apart from the given fields."""

    def __init__(self, base: ModelInfo, **fields: Any) -> None:
        self._base = base
        vars(self).update(fields, parent=base.name, aliases=())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)
