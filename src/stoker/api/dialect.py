"""What the server needs from a dialect, and the reading of a JSON body, which all dialects share."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from stoker.checks import checked, unsupported
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Frame, Reply
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import Sampling, SchedulingOptions
from stoker.models.reader import Summary
from stoker.protocol.engine import EngineInfo
from stoker.tasks.infill import Infill

log = logging.getLogger(__name__)

MAX_NESTING = 128
_MOST_NAMES_LOGGED = 256
_FIELD_NAME = re.compile(r"[\w.-]+")
_logged_names: set[str] = set()


class Offered(Protocol):
    """A model, whether it is loaded or not. Until it has been, its offer and context are what its files suggest."""

    name: str
    path: Path
    aliases: Sequence[str]
    error: str | None  # of the last attempt to load it

    @property
    def status(self) -> str:
        """One of unloaded, loading, loaded and unloading. The last still serves."""

    @property
    def expires_at(self) -> float | None: ...
    @property
    def summary(self) -> Summary: ...
    @property
    def offer(self) -> EngineInfo: ...
    @property
    def context(self) -> int: ...
    @property
    def sampling_defaults(self) -> dict[str, float | int]: ...
    def abilities(self, *, read_files: bool) -> frozenset[str]:
        """Which of tools, thinking and insert it has. That takes the tokenizer, which is slow to read."""


class Models(Protocol):
    """What a server offers to one request.

    If `find` or `infill` has to load the model, the route is run again from its start. So call them first.
    """

    created: int
    fim_model: str | None

    def offered(self) -> Sequence[Offered]: ...
    def describe(self, name: str | None, task: str = "generate") -> Offered:
        """A lone model for the task, which is a feature of offers, answers to any name: agents send their own."""

    def find(self, name: str | None, task: str = "generate") -> Pipeline:
        """The same model, loaded until the request ends."""

    def infill(
        self, model_name: str | None, infill: Infill, sampling: Sampling, scheduling: SchedulingOptions
    ) -> Completion: ...
    def keep_alive(self, seconds: float | None) -> None:
        """How long the model that this request goes on to find may then be idle. None leaves that as it is."""

    def unload(self, name: str | None) -> Offered: ...


class Exchange(ABC):
    """One request that gives a model work, and the way to write its answer. Making one reads the body's fields."""

    model: str | None

    @abstractmethod
    def submit(self, models: Models) -> Completion:
        """Runs on a worker thread, since rendering and tokenizing can be slow."""

    @abstractmethod
    def reply(self, reply: Reply) -> bytes: ...

    def at_once(self, models: Models) -> bytes | None:
        """The whole answer, if this request turns out to generate nothing."""
        return None

    def observe(self, frame: Frame) -> None:  # noqa: B027
        """Sees each frame as it arrives, streamed or not."""


class StreamableExchange(Exchange):
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    stream: bool

    @abstractmethod
    def events(self, model: str, frame: Frame) -> bytes: ...

    @abstractmethod
    def keep_alive(self, model: str) -> bytes:
        """An event that says nothing, for a stream that has been silent for long. It follows the first frame."""

    @abstractmethod
    def error_event(self, error: StokerError) -> bytes:
        """The end of a stream that failed."""

    def streams_refusal(self, error: StokerError) -> bool:
        """True to answer a refused stream with status 200 and `error_event`, for clients that read it only there."""
        return False


class Generating(NamedTuple):
    path: str
    exchange: Callable[[dict[str, Any], SchedulingOptions], Exchange]


class Call(NamedTuple):
    models: Models
    fields: dict[str, Any]  # of the JSON body, if there is one
    scheduling: SchedulingOptions
    path: Mapping[str, str]
    query: Mapping[str, str]


class Query(NamedTuple):
    """A route that answers with one JSON value, from a worker thread."""

    method: str
    path: str
    answer: Callable[[Call], Any]


class Dialect(NamedTuple):
    routes: Sequence[Generating | Query]
    error_body: Callable[[StokerError, int], bytes]  # from the error and its HTTP status


def read_fields(body: bytes | bytearray) -> dict[str, Any]:
    """The fields that are not null. This parser lets NaN and lone surrogates by, so that a check can name the field."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object", code="invalid_json")
    for name, value in fields.items():
        _check_nesting(value, name)
    return {name: value for name, value in fields.items() if value is not None}


def _check_nesting(value: Any, name: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (containers := [one for one in level if isinstance(one, dict | list)]):
            return
        level = [inner for one in containers for inner in (one.values() if isinstance(one, dict) else one)]
    raise RequestError(f"Invalid {name[:64]}: it is nested too deeply, over {MAX_NESTING} levels", param=name[:64])


def required(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise RequestError(f"{name} is required", param=name, code="missing_required_parameter")
    return fields.pop(name)


def take(fields: dict[str, Any], name: str, schema: Any) -> Any:
    """Remove an optional field, and check it."""
    return checked(fields.pop(name, None), schema | None, name)


def inline(fields: dict[str, Any], name: str) -> None:
    """Replace an object by its members, under dotted names that errors can quote."""
    members = take(fields, name, dict[str, Any]) or {}
    fields |= {f"{name}.{key}": value for key, value in members.items() if value is not None}


@contextmanager
def known_as(names: Mapping[str, str]) -> Iterator[None]:
    """A refusal of one of our fields leaves under the client's name for it."""
    try:
        yield
    except RequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        raise RequestError(re.sub(rf"\b{error.param}\b", name, str(error)), param=name, code=error.code) from None


def dismiss_rest(fields: dict[str, Any], unserved: Mapping[str, Sequence[Any]], hints: Collection[str]) -> None:
    """For the fields that nothing has taken. `unserved` lists, for each, the values at which it asks for nothing."""
    for name, harmless in unserved.items():
        if name in fields and fields.pop(name) not in harmless:
            raise unsupported(name)
    log_unknown([name for name in fields if name not in hints])


def named_message(error: StokerError) -> str:
    """Many clients show only the message, so it names the field too."""
    param = error.param if isinstance(error, RequestError) else None
    return f"{error} (in {param})" if param and param not in str(error) else str(error)


def stoker_object(source: Reply | Frame) -> dict[str, Any]:
    """Our own facts, which every dialect adds to a reply and to the end of a stream."""
    facts = {"speculation": source.speculation, "fim": source.fim, "session": source.session}
    return {"warm": source.usage.cached_tokens} | {name: value for name, value in facts.items() if value}


def log_unknown(names: Collection[str]) -> None:
    """A key that is not shaped like a name may be a request's text, as when a body was quoted wrongly."""
    for name in (name[:64] if _FIELD_NAME.fullmatch(name) else "?" for name in names):
        if name not in _logged_names and len(_logged_names) < _MOST_NAMES_LOGGED:
            _logged_names.add(name)
            log.warning("Ignoring the unknown request field %r", name)
