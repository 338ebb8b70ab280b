"""What the generation engine and the pooling engine have in common."""

import logging
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from stoker.errors import RequestError
from stoker.protocol.engine import EngineState, Forget, Load
from stoker.protocol.output import EngineOutput, Failure, aborted
from stoker.protocol.request import EngineRequest

log = logging.getLogger(__name__)

ABORTED = Failure("aborted by the frontend")
Live = TypeVar("Live")


class EngineBase(ABC, Generic[Live]):
    def __init__(self) -> None:
        self.live: dict[str, Live] = {}
        self.warmed_up = False

    @property
    def idle(self) -> bool:
        return not self.live

    @property
    def blocked(self) -> bool:
        """True if every live request is waiting for another thread."""
        return self.idle

    def add(self, request: EngineRequest) -> list[EngineOutput]:
        """Accepts or refuses a request. The answer may come from a later step, as it does for a grammar."""
        try:
            if request.rid in self.live:
                raise RequestError("rid is already in use", param="rid")
            return self._add(request)
        except RequestError as error:
            return self.refuse(request.rid, error)

    def refuse(self, rid: str, error: RequestError) -> list[EngineOutput]:
        """An id gets only one final output, so this also ends a live request with the same id."""
        self.abort([rid])
        # Some gateways drop the message, so it is logged. A grammar's message would quote the client's text.
        log.info("Refused a request: %s", "its grammar is invalid" if error.code == "invalid_grammar" else error)
        return [aborted(rid, Failure.refusal(error))]

    def abort(self, rids: list[str]) -> list[EngineOutput]:
        return [self._cancel(self.live[rid]) for rid in rids if rid in self.live]

    def warm_up(self) -> None:
        """Does the slow preparations that would otherwise stall every stream at first use. No request may be live."""
        self.warmed_up = True

    def forget(self, what: Forget) -> None:
        """Drops these tokens from all caches."""

    def drop_adapter(self, digest: str) -> None:
        """Frees an adapter's weights, once the live requests that use it have ended."""

    def flush(self) -> None:
        """Clears all caches. No request may be live."""

    @abstractmethod
    def _add(self, request: EngineRequest) -> list[EngineOutput]:
        """Makes the request live, or raises RequestError."""

    @abstractmethod
    def _cancel(self, live: Live) -> EngineOutput: ...

    @abstractmethod
    def step(self) -> list[EngineOutput]: ...

    @abstractmethod
    def load(self, engine_index: int) -> Load: ...

    @abstractmethod
    def state(self) -> EngineState: ...
