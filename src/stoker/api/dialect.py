"""The interfaces between the server and the dialects."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from stoker.api.body import BodyDecoder, ModelBody
from stoker.batches.store import BatchStore
from stoker.errors import StokerError
from stoker.generation.frames import Frame, Reply
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import Sampling, SchedulingOptions
from stoker.models.reader import Summary
from stoker.protocol.engine import EngineInfo
from stoker.sessions.store import SessionStore
from stoker.tasks.infill import Infill


class ModelInfo(Protocol):
    """A served model. Until it is first loaded, `engine_info` and `context` are inferred from its files."""

    name: str
    path: Path
    aliases: Sequence[str]
    parent: str | None  # The base model, if this is one of its adapters.
    error: str | None  # Why the last load failed.

    @property
    def status(self) -> str:
        """One of unloaded, loading, loaded and unloading. An unloading model still serves requests."""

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

    def list_models(self) -> Sequence[ModelInfo]: ...
    def describe(self, name: str | None, task: str = "generate") -> ModelInfo:
        """Looks a model up. If only one can do the task, any name selects it, because agents send their own names."""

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


class Handler(ABC):
    """Handles one request that runs a model."""

    def __init__(self, body: ModelBody, scheduling: SchedulingOptions, store: SessionStore) -> None:
        self.model = body.get("model")
        self.stream = bool(body.get("stream"))
        self.scheduling = scheduling
        self.store = store
        self._read(body)

    @abstractmethod
    def _read(self, body: Any) -> None: ...

    @abstractmethod
    def submit(self, models: Models) -> Completion | bytes:
        """Starts the work, or returns the response body if there is none. It runs on a worker thread."""

    @abstractmethod
    def reply(self, reply: Reply) -> bytes: ...

    def observe(self, frame: Frame) -> None:  # noqa: B027
        """Gets each frame as it arrives, even if the reply is not streamed."""


class StreamingHandler(Handler):
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    @abstractmethod
    def events(self, model: str, frame: Frame) -> bytes: ...

    @abstractmethod
    def ping_event(self, model: str) -> bytes:
        """Returns an empty event for an idle stream. It is never called before the first frame."""

    @abstractmethod
    def error_event(self, error: StokerError) -> bytes: ...

    def streams_error(self, error: StokerError) -> bool:
        """Returns True if clients expect this error from `submit` as an `error_event` with status 200."""
        return False


class GenerationRoute(NamedTuple):
    path: str
    summary: str
    body: BodyDecoder
    handler: type[Handler]
    method: str = "POST"


class Call(NamedTuple):
    models: Models
    body: Any
    path: Mapping[str, str]
    query: Mapping[str, str]
    store: SessionStore
    batches: BatchStore


class JsonRoute(NamedTuple):
    """Its handler runs on a worker thread and returns a JSON value, or an iterator over its encoded pieces."""

    method: str
    path: str
    summary: str
    handler: Callable[[Call], Any]
    body: BodyDecoder | None = None
    query: Sequence[str] = ()  # Parameter names, for OpenAPI.
    media_type: str = "application/json"  # Another type needs a handler that returns an iterator.


Route = GenerationRoute | JsonRoute


class Dialect(NamedTuple):
    routes: Sequence[Route]
    error_body: Callable[[StokerError, int], bytes]  # The integer is the HTTP status.
