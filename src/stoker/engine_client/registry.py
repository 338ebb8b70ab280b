"""The engines that have joined a frontend. The wire cannot reject one, so a refused engine stays connected and idle."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property, reduce
from pathlib import PurePosixPath
from typing import Any

from msgspec.structs import asdict, replace

from stoker.engine_client.watchdog import Watchdog
from stoker.errors import ModelError
from stoker.models.hub.locate import Located
from stoker.options import EngineOptions
from stoker.protocol.engine import EngineSpec, EngineState, Forget
from stoker.wire.frontend_link import EngineConnection

log = logging.getLogger(__name__)

_MAX_PENDING_FORGETS = 1024


class EngineHandle:
    """One engine, from its handshake until it disconnects."""

    def __init__(self, connection: EngineConnection, spec: EngineSpec) -> None:
        self.connection = connection
        self.rank = connection.rank
        self.spec = spec
        self.info = spec.info  # None for a foreign engine
        self.weights = spec.info.weights if spec.info else ""  # their digest, if the engine reports one
        self.exact_fingerprint = spec.info.fingerprint if spec.info and "exact" in spec.info.features else ""
        self.decodes = spec.info is None or spec.info.role != "prefill"
        self.joined_at = time.monotonic()
        self.watchdog = Watchdog()
        self.prefill_rids: set[str] = set()  # its unfinished prefill-only requests
        self.state = EngineState()
        self.awaiting_state = False


Loads = Counter[EngineHandle | None]  # the number of requests on each engine, with unsent ones under None


class EngineRegistry:
    """Only the supervisor's sending thread adds and removes engines. Any thread may read them or ask their state."""

    def __init__(self, model: Located, options: EngineOptions) -> None:
        self.engines: tuple[EngineHandle, ...] = ()
        self.ranks: frozenset[int] = frozenset()  # of every decode engine that has ever joined
        self.rejoins = 0
        self._model = model
        self._external = bool(options.listen)  # Child processes need no checks.
        if self._external:
            from stoker.models.reader import open_checkpoint  # This import is slow, and must not delay a child's start.

            self._vocab_size = open_checkpoint(model.path).vocab_size
        self._context = options.context
        self._standby: list[EngineHandle] = []  # Each has the rank of an active engine.
        self._pending_forgets: dict[int, deque[Forget]] = {}  # by the rank of an engine that has left
        self._state_arrived = threading.Condition()

    @property
    def decode_engines(self) -> list[EngineHandle]:
        return [engine for engine in self.engines if engine.decodes]

    def freeze_spec(self) -> EngineSpec:
        """Returns what the engines offer together. An engine that joins later must have at least that context."""
        first = min(self.decode_engines, key=lambda engine: (engine.info is None, engine.rank))
        if self._context is None or not self._external:
            self._context = min(engine.spec.context for engine in self.decode_engines)
        return replace(first.spec, context=self._context)

    def add(self, engine: EngineHandle) -> None:
        if self._external and (mismatch := self._find_mismatch(engine.spec)):
            log.error("Refused engine %d: %s", engine.rank, mismatch)
        elif any(other.rank == engine.rank for other in self.engines):
            if self._external:
                log.error("Engine %d waits, because another has that index; give each its own --index", engine.rank)
            self._standby.append(engine)
        else:
            self._activate(engine)

    def remove(self, engine: EngineHandle) -> None:
        self._standby = [other for other in self._standby if other is not engine]
        if engine in self.engines:
            self.engines = tuple(other for other in self.engines if other is not engine)
            self._pending_forgets[engine.rank] = deque(maxlen=_MAX_PENDING_FORGETS)
            if successor := next((other for other in self._standby if other.rank == engine.rank), None):
                self._standby.remove(successor)
                self.add(successor)

    def forget(self, what: Forget) -> None:
        """Tells every Stoker engine. One that has left is told when it rejoins, since its disk cache outlives it."""
        for engine in self.engines:
            if engine.info:
                engine.connection.forget(what)
        for pending in self._pending_forgets.values():
            pending.append(what)

    def drop_adapter(self, digest: str) -> None:
        for engine in self.engines:
            if engine.info:
                engine.connection.drop_adapter(digest)

    def on_state(self, engine: EngineHandle, state: EngineState) -> None:
        with self._state_arrived:
            engine.state = state
            engine.awaiting_state = False
            self._state_arrived.notify_all()

    def total_state(self, on_sending_thread: Callable[[Callable[[], None]], None], timeout: float) -> EngineState:
        engines = self.engines
        with self._state_arrived:
            for engine in engines:
                engine.awaiting_state = engine.info is not None
            on_sending_thread(self._request_states)
            self._state_arrived.wait_for(lambda: not any(engine.awaiting_state for engine in engines), timeout)
        total = reduce(_sum, (asdict(engine.state) for engine in engines), asdict(EngineState()))
        if not self._external:  # Child processes share one disk cache.
            total["disk_cache_bytes"] = max((engine.state.disk_cache_bytes for engine in engines), default=0)
        return EngineState(**total)

    def _request_states(self) -> None:
        for engine in self.engines:
            if engine.info:
                engine.connection.request_state()

    def _activate(self, engine: EngineHandle) -> None:
        self.rejoins += engine.rank in self._pending_forgets
        for what in self._pending_forgets.pop(engine.rank, ()):
            if engine.info:
                engine.connection.forget(what)
        self.engines = (*self.engines, engine)
        self.ranks = self.ranks | {engine.rank} if engine.decodes else self.ranks - {engine.rank}
        if self._external:
            log.info("Engine %d has joined (%s)", engine.rank, engine.spec.version or "no version")
        if len({other.info and other.info.fingerprint for other in self.engines}) > 1:
            message = "Engine %d differs from others in its weights, options or arithmetic: their outputs and KV differ"
            log.warning(message, engine.rank)

    @cached_property
    def _weights_digest(self) -> str:
        from stoker.models.hub.digest import weights_digest  # Few frontends need these.
        from stoker.models.hub.installed import weight_files

        try:
            return weights_digest(weight_files(self._model.path))
        except (OSError, ModelError):
            return ""

    def _find_mismatch(self, spec: EngineSpec) -> str | None:
        model = self._model
        names = {_base_name(model.name), _base_name(model.path.name)}
        same_name = not spec.model_name or _base_name(spec.model_name) in names
        if not same_name and not (spec.info and spec.info.weights and spec.info.weights == self._weights_digest):
            advice = "if that is the same model, give their folders or files one name"
            return f"it serves {spec.model_name!r}, and this frontend {model.name!r}; {advice}"
        if spec.info and spec.info.vocab_size != self._vocab_size:
            return f"its vocabulary has {spec.info.vocab_size} tokens, and that of {model.name} {self._vocab_size}"
        needed = self._context or 2
        if spec.context < needed:
            return f"its context is {spec.context} tokens, and this frontend needs {needed}"
        return None


def _base_name(name: str) -> str:
    """A model's parent folder and its owner differ from machine to machine."""
    return PurePosixPath(name).name.casefold()


def _sum(one: Any, other: Any) -> Any:
    if isinstance(one, dict):
        return one | {name: _sum(one[name], value) if name in one else value for name, value in other.items()}
    return one + other
