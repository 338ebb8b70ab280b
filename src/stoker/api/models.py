"""What a dialect can ask of the served models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.preset import Preset
from stoker.generation.request.types import Sampling, SchedulingOptions
from stoker.models.reader import Summary
from stoker.protocol.engine import EngineInfo
from stoker.tasks.infill import Infill

Kind = Literal["model", "adapter", "preset"]


class ModelInfo(Protocol):
    """A served model. Until it is first loaded, `engine_info` and `context` are inferred from its files."""

    name: str
    path: Path
    aliases: Sequence[str]
    kind: Kind
    parent: str | None  # The base of an adapter or a preset.
    preset: Preset | None  # Its settings, if it is a preset.
    error: str | None  # Why the last load failed.

    @property
    def status(self) -> str:
        """One of unloaded, loading, loaded and unloading. An unloading model still serves requests."""

    @property
    def size(self) -> int:
        """The bytes of its weights on disk."""

    @property
    def memory(self) -> int:
        """The least bytes that it needs to load."""

    @property
    def deletable(self) -> bool:
        """True for a preset, and for a model in the Hugging Face cache that the server was not started with."""

    def fits(self, limit: int) -> bool: ...
    @property
    def expires_at(self) -> float | None: ...
    @property
    def summary(self) -> Summary: ...
    @property
    def engine_info(self) -> EngineInfo: ...
    @property
    def context(self) -> int: ...
    @property
    def sampling_defaults(self) -> dict[str, Any]: ...
    def text_features(self, *, read_files: bool) -> frozenset[str]:
        """Returns a subset of tools, thinking and insert. `read_files` allows the slow read of the tokenizer."""


class Models(Protocol):
    """One request's access to the served models.

    If `find`, `infill` or `load` has to load the model, the route runs again from its start, so call them first.
    """

    created: int
    fim_model: str | None
    keep_alive: float | None  # Set it to change the idle timeout of the model that this request finds next.

    @property
    def memory_limit(self) -> int:
        """The bytes that all loaded models together may take."""

    def list_models(self) -> Sequence[ModelInfo]: ...
    def describe(self, name: str | None, task: str = "generate") -> ModelInfo:
        """Looks a model up. If only one can do the task, any name selects it, because agents send their own names."""

    def describe_exactly(self, name: str, param: str = "model") -> ModelInfo:
        """Like `describe`, but an unknown name is always refused."""

    def find(self, name: str | None, task: str = "generate") -> Pipeline:
        """Like `describe`, but also loads the model and keeps it loaded until the request ends."""

    def infill(self, name: str | None, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions) -> Completion:
        """Uses the FIM model if there is one, and otherwise the named model."""

    def load(self, name: str | None, task: str = "generate") -> Pipeline:
        """Like `find`, for a request that only loads the model. This and `unload` need an admin key."""

    def unload(self, name: str | None) -> ModelInfo:
        """Needs the model's id or an alias, even on a server with one model."""

    def load_adapter(self, model: str | None, name: str, source: str, *, replace: bool) -> ModelInfo:
        """Adds a LoRA adapter to a model, which then also answers to `name`. This and the next need an admin key."""

    def unload_adapter(self, name: str) -> None:
        """Requests that have begun keep the adapter."""

    def save_preset(self, preset: Preset, param: str = "model") -> None:
        """Needs an admin key. It replaces a preset of that name, but never a model. `param` is the name's field."""

    def delete_preset(self, name: str) -> bool:
        """Needs an admin key. Returns False if the name is not a preset's."""
