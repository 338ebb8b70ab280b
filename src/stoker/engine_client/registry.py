"""Which engines take part. The wire cannot turn one away, so one that is refused is left connected and idle."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker.engine_client.watchdog import Watchdog
from stoker.errors import ModelError
from stoker.models.hub.locate import Located
from stoker.wire.control import ControlRequest, EngineState, StateReply
from stoker.wire.gate import Visit
from stoker.wire.handshake import EngineInfo, Registration

THREAD_PREFIX = "stoker-engines"


class EngineHandle:
    def __init__(self, link: Visit, registration: Registration) -> None:
        self.link = link
        self.rank = link.index
        self.registration = registration
        self.offer: EngineInfo | None = registration.stoker or None  # None for an engine that is not Stoker's
        self.joined = time.monotonic()
        self.watchdog = Watchdog()
        self.state = EngineState()
        self.state_due = False

    @property
    def serves(self) -> bool:
        """It takes whole requests, and not only their prompts."""
        return self.offer is None or self.offer.role != "prefill"


log = logging.getLogger(__name__)


class States:
    def __init__(self, *, one_disk: bool) -> None:
        self._one_disk = one_disk
        self._arrived = threading.Condition()

    def note(self, peer: EngineHandle, reply: StateReply) -> None:
        try:
            peer.state = msgspec.convert(reply.internal_state, EngineState)
        except msgspec.ValidationError as error:
            log.warning("Dropped the state of engine %d: %s", peer.rank, error)
        with self._arrived:
            peer.state_due = False
            self._arrived.notify_all()

    def gather(self, peers: Sequence[EngineHandle], ask: Callable[[], None], seconds: float) -> EngineState:
        with self._arrived:
            for peer in peers:
                peer.state_due = peer.offer is not None
            ask()
            self._arrived.wait_for(lambda: not any(peer.state_due for peer in peers), seconds)
        total: dict[str, Any] = msgspec.structs.asdict(EngineState())
        for peer in peers:
            total = _sum(total, msgspec.structs.asdict(peer.state))
        if self._one_disk:
            total["disk_cache_bytes"] = max((peer.state.disk_cache_bytes for peer in peers), default=0)
        return EngineState(**total)


def _sum(one: Any, other: Any) -> Any:
    if isinstance(one, dict):
        return one | {name: _sum(one[name], value) if name in one else value for name, value in other.items()}
    return one + other


_MOST_OWED = 1024


class EngineRegistry:
    """The sending thread changes it, and any thread may read `peers` and `ranks`."""

    def __init__(self, model: Located, vocab_size: int | None, context: int | None) -> None:
        """Without `vocab_size` the engines are children, which need no checks."""
        self.peers: tuple[EngineHandle, ...] = ()
        self.ranks: frozenset[int] = frozenset()  # of every engine that has ever served
        self.returns = 0
        self._model, self._vocab_size, self._context = model, vocab_size, context
        self._spares: list[EngineHandle] = []  # each has the rank of one that takes part
        self._owed: dict[int, deque[ControlRequest]] = {}  # by the rank of an engine that has left

    @property
    def serving(self) -> list[EngineHandle]:
        return [peer for peer in self.peers if peer.serves]

    def settle(self) -> Registration:
        """What the engines offer together. One that comes later must have as long a context."""
        first = min(self.serving, key=lambda peer: (peer.offer is None, peer.rank))
        if self._context is None or self._vocab_size is None:
            self._context = min(peer.registration.max_model_len for peer in self.serving)
        return replace(first.registration, max_model_len=self._context)

    def add(self, peer: EngineHandle) -> None:
        if objection := self._objection(peer):
            log.error("Refused engine %d: %s", peer.rank, objection)
        elif any(other.rank == peer.rank for other in self.peers):
            if self._vocab_size is not None:
                log.error("Engine %d waits, because another has that index; give each its own --index", peer.rank)
            self._spares.append(peer)
        else:
            self._admit(peer)

    def remove(self, peer: EngineHandle) -> None:
        self._spares = [spare for spare in self._spares if spare is not peer]
        if peer in self.peers:
            self.peers = tuple(other for other in self.peers if other is not peer)
            self._owed[peer.rank] = deque(maxlen=_MOST_OWED)
            if heir := next((spare for spare in self._spares if spare.rank == peer.rank), None):
                self._spares.remove(heir)
                self.add(heir)

    def tell_all(self, request: ControlRequest) -> None:
        """Each of our own engines. One that has left is told when it is back, since its disk outlives it."""
        for peer in self.peers:
            if peer.offer:
                peer.link.control(request)
        for owed in self._owed.values():
            owed.append(request)

    def _admit(self, peer: EngineHandle) -> None:
        self.returns += peer.rank in self._owed
        for request in self._owed.pop(peer.rank, ()):
            if peer.offer:
                peer.link.control(request)
        self.peers = (*self.peers, peer)
        self.ranks = self.ranks | {peer.rank} if peer.serves else self.ranks - {peer.rank}
        if self._vocab_size is not None:
            log.info("Engine %d has joined (%s)", peer.rank, peer.registration.vllm_version or "no version")
        if len({other.offer and other.offer.fingerprint for other in self.peers}) > 1:
            message = "Engine %d differs from others in its weights, options or processor: they share no bits or KV"
            log.warning(message, peer.rank)

    @cached_property
    def _weights(self) -> str:
        from stoker.models.hub.installed import weight_files  # few frontends need these
        from stoker.wire.weights import weights_digest

        try:
            return weights_digest(weight_files(self._model.path))
        except (OSError, ModelError):
            return ""

    def _objection(self, peer: EngineHandle) -> str | None:
        if self._vocab_size is None:
            return None
        model, registration = self._model, peer.registration
        names = {_last_part(model.name), _last_part(model.path.name)}
        named_alike = not registration.instance_id or _last_part(registration.instance_id) in names
        if not named_alike and not (peer.offer and peer.offer.weights and peer.offer.weights == self._weights):
            advice = "if that is the same model, give their folders or files one name"
            return f"it serves {registration.instance_id!r}, and this frontend {model.name!r}; {advice}"
        if peer.offer and peer.offer.vocab_size != self._vocab_size:
            return f"its vocabulary has {peer.offer.vocab_size} tokens, and that of {model.name} {self._vocab_size}"
        if registration.max_model_len < (needed := self._context or 2):
            return f"its context is {registration.max_model_len} tokens, and this frontend needs {needed}"
        return None


def _last_part(name: str) -> str:
    """A model's folder and its owner differ from machine to machine."""
    return PurePosixPath(name).name.casefold()
