"""The interfaces between the server and the dialects."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from stoker.api.body import BodyDecoder, ModelBody
from stoker.api.downloads import Downloads
from stoker.api.models import Models
from stoker.batches.store import BatchStore
from stoker.errors import StokerError
from stoker.generation.frames import Frame, Reply
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import SchedulingOptions
from stoker.request_warnings import RequestWarning
from stoker.sessions.store import SessionStore


class Handler(ABC):
    """Handles one request that runs a model."""

    media_types: ClassVar[Sequence[str]] = ()  # What `reply` may return besides JSON, for OpenAPI.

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

    def headers(self, warnings: list[RequestWarning]) -> dict[str, str]:
        """Returns the headers of an unstreamed reply."""
        return {"content-type": "application/json"}


class LongHandler(Handler):
    """Its work reads the request's body as it goes, and may outlast a client's timeout even if it is not streamed.

    A slow reply therefore begins before it is complete. Both methods run on a worker thread.
    """

    @abstractmethod
    def check_input(self) -> None:
        """Raises what the work would find wrong with the rest of the input, while that can still set the status."""

    @abstractmethod
    def early_bytes(self) -> bytes:
        """Returns the next part of the response's body, which `reply` then leaves out."""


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
    downloads: Downloads
    admin: bool  # Whether the request's key is an admin's.


PROGRESS_TYPE = "application/x-ndjson"


class Progress(NamedTuple):
    """Long work, which runs while the event loop reads its reports, and stops if the client leaves."""

    reports: AsyncGenerator[dict[str, Any]]
    stream: bool  # If True, each report is sent as a line. Otherwise, the last one is the response.


class JsonRoute(NamedTuple):
    """Its handler runs on a worker thread, and returns a JSON value, an iterator over its pieces, or `Progress`."""

    method: str
    path: str
    summary: str
    handler: Callable[[Call], Any]
    body: BodyDecoder | None = None
    query: Sequence[str] = ()  # Parameter names, for OpenAPI.
    media_type: str = "application/json"  # Another type needs a handler that returns an iterator.
    reports_progress: bool = False  # For OpenAPI.


Route = GenerationRoute | JsonRoute


class Dialect(NamedTuple):
    routes: Sequence[Route]
    error_body: Callable[[StokerError, int], bytes]  # The integer is the HTTP status.
    absent: Mapping[str, str] = {}  # Why its clients find no route at the paths with these prefixes.
