"""The engines' figures, asked for together and added up."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from stoker.generation.engines.peer import Peer
from stoker.wire.control import EngineState, StateReply

log = logging.getLogger(__name__)


class States:
    def __init__(self, *, one_disk: bool) -> None:
        self._one_disk = one_disk
        self._arrived = threading.Condition()

    def note(self, peer: Peer, reply: StateReply) -> None:
        try:
            peer.state = msgspec.convert(reply.internal_state, EngineState)
        except msgspec.ValidationError as error:
            log.warning("Dropped the state of engine %d: %s", peer.rank, error)
        with self._arrived:
            peer.state_due = False
            self._arrived.notify_all()

    def gather(self, peers: Sequence[Peer], ask: Callable[[], None], seconds: float) -> EngineState:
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
