"""What the wire asks of an engine, whether its model generates or pools."""

import logging
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from stoker.engine.serving.refusals import refusal_row
from stoker.errors import RequestError
from stoker.wire.control import EngineState, Forget
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Load, Row

log = logging.getLogger(__name__)

Task = TypeVar("Task")


class EngineBase(ABC, Generic[Task]):
    def __init__(self) -> None:
        self.live: dict[str, Task] = {}

    @property
    def idle(self) -> bool:
        return not self.live

    @property
    def only_waiting(self) -> bool:
        """Whatever is live waits for another thread."""
        return self.idle

    def add(self, request: GenerateRequest) -> list[Row]:
        """Answers with an empty row if the request will be served, and with a final one if not.

        The answer may come from a later step, as it does for a request with a grammar.
        """
        if not isinstance(rid := request.rid, str):
            log.warning("Dropped a request that does not have exactly one id")
            error = RequestError("rid must be one string", param="rid")
            return [row for one in rid or () for row in self.refuse(one, error)]
        try:
            if rid in self.live:
                raise RequestError("rid is already in use", param="rid")
            if request.validation_error:
                raise RequestError(request.validation_error, param="validation_error")
            return self._take(rid, request)
        except RequestError as error:
            return self.refuse(rid, error)

    def refuse(self, rid: str, error: RequestError) -> list[Row]:
        """An id gets one final row, so this also ends a live request of the same id."""
        self.abort([rid])
        return [refusal_row(rid, error)]

    def abort(self, rids: list[str]) -> list[Row]:
        return [self._cancel(self.live[rid]) for rid in rids if rid in self.live]

    def forget(self, what: Forget) -> None:
        """Keep nothing of these tokens."""

    def flush(self) -> None:
        """Keep nothing of any. No request is live."""

    @abstractmethod
    def _take(self, rid: str, request: GenerateRequest) -> list[Row]:
        """Make it live, or raise RequestError."""

    @abstractmethod
    def _cancel(self, task: Task) -> Row: ...

    @abstractmethod
    def step(self) -> list[Row]: ...

    @abstractmethod
    def load(self, engine_index: int) -> Load: ...

    @abstractmethod
    def state(self) -> EngineState: ...
