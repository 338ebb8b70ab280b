"""Handing flights to engines, and their rows back. All but `hear` runs on the sending thread."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from msgspec.structs import replace

from stoker.engine_client import compat as offers
from stoker.engine_client.disagg import feeds, split, worth_splitting
from stoker.engine_client.registry import EngineHandle
from stoker.engine_client.router import Router, prefix_keys
from stoker.engine_client.tracker import InflightRequest, RequestTracker
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row, abort_row


class _Twin(NamedTuple):
    peer: EngineHandle
    rid: str


class Dispatcher:
    def __init__(self, flights: RequestTracker, *, routes: bool) -> None:
        """Unless it `routes`, there is never more than one engine, and no prompt is hashed."""
        self._flights = flights
        self._routes = routes
        self._router = Router()
        self._twins: dict[str, _Twin] = {}  # by the id of the request that each is for
        self._prefilling: dict[str, EngineHandle] = {}  # by the twin's own id
        self._ended: deque[tuple[EngineHandle, InflightRequest]] = deque()
        self._previous: tuple[int, list[int]] = (0, [])

    def loads(self) -> Counter[Hashable]:
        """The requests that each engine holds, with twins."""
        return self._flights.loads() + Counter[Hashable](self._prefilling.copy().values())

    def hear(self, peer: EngineHandle, rows: list[Row]) -> bool:
        """True if there is now something for `send_due` to do."""
        due = False
        for row in rows:
            if row.finish_reason and (flight := self._flights.held(row.rid, peer)):
                if peer.offer is None:
                    offers.fill_in(row, flight.request)
                if self._routes:
                    self._ended.append((peer, flight))
                    due = True
            elif row.finish_reason:
                self._prefilling.pop(row.rid, None)
            due |= self._flights.deliver(row, peer)
        return due

    def send_due(self, peers: Sequence[EngineHandle]) -> None:
        while self._ended:
            peer, flight = self._ended.popleft()
            self._end_twin(flight.rid)
            if flight.output and peer in peers:  # the next turn will begin with the reply
                self._router.remember(peer, prefix_keys(flight.request, flight.output))
        while any(peer.serves for peer in peers) and (due := self._flights.unsent()):
            loads = self.loads() if self._routes else Counter()
            for flight in due:
                self._send(flight, peers, loads)
            if all(flight.rid in self._flights for flight in due):
                break  # or else a suspect may have been refused, and others can follow

    def cancel(self, rids: list[str]) -> None:
        held: dict[EngineHandle, list[str]] = {}
        for flight in self._flights.cancel(rids):
            held.setdefault(cast(EngineHandle, flight.engine), []).append(flight.rid)
            self._end_twin(flight.rid)
        for peer, its_rids in held.items():
            peer.link.abort(its_rids)
            if peer.offer is None:  # only ours answer
                self.hear(peer, [abort_row(rid, "cancelled") for rid in its_rids])

    def drop(self, peer: EngineHandle) -> None:
        """It has died. What it held is sent anew, except twins: a decode engine makes up for those by itself."""
        for rid, twin in list(self._twins.items()):
            if twin.peer is peer:
                del self._twins[rid]
                self._prefilling.pop(twin.rid, None)
            elif self._flights.held(rid, peer):
                self._end_twin(rid)
        self._router.drop(peer)
        self._flights.note_crash(peer, peer.joined)

    def _send(self, flight: InflightRequest, peers: Sequence[EngineHandle], loads: Counter[Hashable]) -> None:
        request = flight.resumption()
        serving = [peer for peer in peers if peer.serves]
        # The stream of a pinned engine that has died goes on elsewhere.
        serving = [peer for peer in serving if peer.rank == request.data_parallel_rank] or serving
        lacks = {peer: offers.lack(request, peer.registration) for peer in serving}
        able = [peer for peer in serving if not lacks[peer]]
        if not able:
            self._flights.deliver(_refusal(flight, cast(offers.Unsupported, lacks[serving[0]])), None)
            return
        if request.data_parallel_rank is not None:
            request = replace(request, data_parallel_rank=None)
        peer = able[0]
        try:
            if self._routes:
                peer, request = self._route(flight, request, able, peers, loads)
            flight.engine = peer
            peer.link.add(request if peer.offer else offers.translate(request))
        except (OverflowError, ValueError, TypeError) as error:  # such as an integer beyond 64 bits
            self._end_twin(flight.rid)
            self._flights.deliver(abort_row(flight.rid, f"Invalid request: {error}", status_code=400), flight.engine)

    def _route(
        self,
        flight: InflightRequest,
        request: GenerateRequest,
        able: list[EngineHandle],
        peers: Sequence[EngineHandle],
        loads: Counter[Hashable],
    ) -> tuple[EngineHandle, GenerateRequest]:
        keys = prefix_keys(request)
        this = (id(flight.listener), keys[-1:])
        sibling, self._previous = this == self._previous, this
        peer = self._router.choose(able, keys, loads, sibling=sibling)
        feeders = [other for other in peers if feeds(other, peer)]
        if feeders and worth_splitting(request, self._router.match(peer, keys)):
            feeder = self._router.choose(feeders, keys, loads)
            request, twin = split(request, feeder)
            rid = cast(str, twin.rid)
            self._twins[flight.rid], self._prefilling[rid] = _Twin(feeder, rid), feeder
            feeder.link.add(twin)
            self._router.remember(feeder, keys)
            loads[feeder] += 1
        self._router.remember(peer, keys)
        loads[peer] += 1
        return peer, request

    def _end_twin(self, rid: str) -> None:
        if twin := self._twins.pop(rid, None):
            self._prefilling.pop(twin.rid, None)
            twin.peer.link.abort([twin.rid])


def _refusal(flight: InflightRequest, lack: offers.Unsupported) -> Row:
    what = lack.what or lack.param
    if flight.last_crash:  # it was valid where it began
        return abort_row(flight.rid, f"The engine has stopped, and no other offers {what}")
    message = f"The engine behind this server does not offer {what}"
    return abort_row(flight.rid, message, status_code=400, param=lack.param, code="unsupported_parameter")
