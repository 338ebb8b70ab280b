"""The LoRA adapters that an engine has loaded.

A request names its adapter by path and digest, and the engine loads it at first use. So an engine that joins or
restarts needs to be told nothing.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from cachetools import LRUCache

from stoker.errors import ModelError, RequestError
from stoker.models.formats.lora import Lora, read_lora
from stoker.models.hub.digest import lora_digest
from stoker.options import MAX_ADAPTERS
from stoker.protocol.request import Adapter
from stoker.runtimes.base import AdapterWeights, Runtime, SupportsLora

_CHANGED = "The engine cannot read this adapter's files, or they have changed since it was loaded; load it again"


class AdapterCache:
    """A sequence holds its adapter's weights itself, so dropping them here harms no request."""

    def __init__(self, runtime: Runtime, own_paths: Sequence[str] = ()) -> None:
        """`own_paths` are for an engine on another host, where the frontend's paths may not exist."""
        self._runtime = runtime
        self._own_paths = own_paths
        # There is room for the model's default adapter too, and for one that replaces another.
        self._loaded = LRUCache[str, AdapterWeights](MAX_ADAPTERS + 2)

    def find(self, adapter: Adapter | None) -> AdapterWeights:
        if adapter is None:
            return None
        if adapter.digest not in self._loaded:
            self._loaded[adapter.digest] = self._load(adapter)
        return self._loaded[adapter.digest]

    def drop(self, digest: str) -> None:
        self._loaded.pop(digest, None)

    def _load(self, adapter: Adapter) -> AdapterWeights:
        if not self._runtime.capabilities.has_lora:
            raise _refusal("Adapters need the native runtime on the CPU")
        if lora := next(filter(None, (_read(path, adapter.digest) for path in (adapter.path, *self._own_paths))), None):
            try:
                weights = cast(SupportsLora, self._runtime).load_adapter(lora)
                if lora_digest(lora) == adapter.digest:  # The files did not change meanwhile.
                    return weights
            except ModelError as error:
                raise _refusal(str(error)) from None
            except OSError:
                pass
        raise _refusal(_CHANGED)


def _read(path: str, digest: str) -> Lora | None:
    with suppress(ModelError, ValueError):  # A path may hold a null character.
        if lora_digest(lora := read_lora(Path(path))) == digest:
            return lora
    return None


def _refusal(message: str) -> RequestError:
    return RequestError(message, param="adapter")
